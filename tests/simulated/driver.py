"""A CUDA driver in Python. Device memory is host memory, work is deferred until a wait, and graphs replay in any
order that their edges allow. It refuses what NVIDIA documents as illegal."""

import ctypes
import inspect
import random
import re
import subprocess
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from cuda.bindings import driver as bindings

from edgerun.devices import kernels

INVALID_VALUE, NO_DEVICE, INVALID_CONTEXT, NOT_READY, CAPTURE_UNSUPPORTED = 1, 100, 201, 600, 900
KERNEL, MEMCPY, HOST, GRAPH, CONDITIONAL = 0, 1, 3, 4, 13
# The oldest JetPack for these bindings. A function that they want from a newer driver is not found.
DRIVER_VERSION = 13000 if bindings.CUDA_VERSION >= 13000 else 12060
POISON = 0xFF  # NaN as a float, -1 as an integer
_NEED_NO_CONTEXT = re.compile("cuInit|cuDevice|cuDriver|cuCtxPush")


def put(address, value, kind=ctypes.c_uint64):
    kind.from_address(address).value = value


def words(address, count):
    return list((ctypes.c_uint64 * count).from_address(address)) if count else []


@dataclass(eq=False)
class Node:
    kind: int
    after: list
    work: object = None
    graph: object = None
    condition: object = None
    loops: bool = False
    label: str = ""
    ends: tuple = ()


@dataclass(eq=False)
class Graph:
    nodes: list = field(default_factory=list)
    conditions: list = field(default_factory=list)

    def walk(self):
        for node in self.nodes:
            yield node
            if node.graph:
                yield from node.graph.walk()


class Library:
    """Loaded once, since the bindings keep its function pointers. It has no device unless `gpu` is set."""

    def __init__(self, folder):
        (folder / "kernels.cu").write_text(kernels.source())
        source, library = Path(__file__).with_name("emulator.cpp"), folder / "emulator.so"
        # Under the driver's own name, so that the bindings find it already loaded.
        options = ["-std=c++17", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{folder}"]
        subprocess.run(["g++", *options, source, "-o", library], check=True)
        self.dll, self.gpu, self._callbacks = ctypes.CDLL(str(library)), None, {}
        self.dll.emulate.argtypes = [ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p, ctypes.c_int]
        expanded = subprocess.run(
            ["cpp", "-x", "c++", folder / "kernels.cu"], check=True, capture_output=True, text=True
        ).stdout
        self.arities = {
            name: text.count(",") + 1 for name, text in re.findall(r"__global__ void (\w+)\((.*?)\)", expanded, re.S)
        }
        self._resolve = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)(self._callback)
        ctypes.c_void_p.in_dll(self.dll, "resolve").value = ctypes.cast(self._resolve, ctypes.c_void_p).value

    def _callback(self, symbol, version):
        name = symbol.decode()
        if not hasattr(SimulatedGpu, name) or version > DRIVER_VERSION:
            return None
        parameters = list(inspect.signature(getattr(SimulatedGpu, name)).parameters.values())[1:]
        kinds = [ctypes.c_uint32 if parameter.annotation is int else ctypes.c_uint64 for parameter in parameters]
        callback = ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(
            lambda *arguments: self.gpu.dispatch(name, arguments) if self.gpu else NO_DEVICE
        )
        return ctypes.cast(self._callbacks.setdefault(name, callback), ctypes.c_void_p).value


class SimulatedGpu:
    """A parameter annotated `int` is 32 bits wide. The others are handles, addresses and sizes."""

    pinned = {}  # noqa: RUF012 (shared, because pinned outputs outlive a test)

    def __init__(self, library):
        self.library, self.random = library, random.Random(0)
        self.name, self.driver_version, self.multiprocessors = "Simulated GPU", DRIVER_VERSION, 16
        self.clock_offset_ns = 10**18
        self.calls, self.faults, self.objects, self.allocations = Counter(), [], {}, {}
        self.queue, self.capture, self.context_depth, self.stalled = [], None, 0, False
        self.executables, self.stream_waits, self.orders = [], [], set()

    def dispatch(self, name, arguments):
        self.calls[name] += 1
        if not self.context_depth and not _NEED_NO_CONTEXT.match(name):
            self.faults.append(f"{name} with no current context")
            return INVALID_CONTEXT
        try:
            return getattr(self, name)(*arguments) or 0
        except Exception as error:
            self.faults.append(f"{name}: {error!r}")
            return INVALID_VALUE

    def new(self, target, value):
        self.objects[id(value)] = value
        put(target, id(value))
        return value

    def submit(self, work, kind=KERNEL, **fields):
        if self.capture is None:
            self.queue.append(work)
        else:
            self.capture.nodes.append(Node(kind, self.capture.nodes[-1:], work, **fields))

    def drain(self):
        if self.capture is not None:
            return CAPTURE_UNSUPPORTED
        while self.queue:
            self.queue.pop(0)()

    def replay(self, graph):
        done, waiting = [], list(graph.nodes)
        while waiting:
            node = self.random.choice([node for node in waiting if all(other in done for other in node.after)])
            waiting.remove(node)
            done.append(node)
            if node.kind == CONDITIONAL:
                assert node.condition.value in (0, 1), "a condition was not set"
                while node.condition.value:
                    self.replay(node.graph)
                    if not node.loops:
                        break
                node.condition.value = POISON
            elif node.graph:
                self.replay(node.graph)
            else:
                node.work()
        return tuple(map(graph.nodes.index, done))

    def kernel(self, function, blocks, threads, pointers):
        name = self.objects[function].name
        assert blocks > 0 and threads in (1, kernels.BLOCK_THREADS)
        values = (ctypes.c_uint64 * 8)(
            *(words(pointer, 1)[0] for pointer in words(pointers, self.library.arities[name]))
        )
        address = ctypes.cast(getattr(self.library.dll, name), ctypes.c_void_p)

        def run():
            ctypes.c_longlong.in_dll(self.library.dll, "simulated_clock_ns").value = (
                time.monotonic_ns() + self.clock_offset_ns
            )
            self.library.dll.emulate(address, blocks, threads, values, self.random.random() < 0.5)

        return run

    def add(self, target, graph, dependencies, count, kind, /, **fields):
        after = [self.objects[handle] for handle in words(dependencies, count)]
        assert len(set(after)) == count and all(node in self.objects[graph].nodes for node in after)
        node = Node(kind, after, **fields)
        self.objects[graph].nodes.append(self.new(target, node))
        return node

    def cuInit(self, flags: int):
        pass

    def cuDriverGetVersion(self, out):
        put(out, self.driver_version, ctypes.c_int)

    def cuDeviceGetCount(self, out):
        put(out, 1, ctypes.c_int)

    def cuDeviceGet(self, out, index: int):
        put(out, index, ctypes.c_int)

    def cuDeviceGetName(self, out, size: int, device: int):
        ctypes.memmove(out, self.name.encode() + b"\0", len(self.name) + 1)

    def cuDeviceGetUuid(self, out, device: int):
        ctypes.memset(out, 7, 16)

    def cuDeviceGetAttribute(self, out, attribute: int, device: int):
        put(out, {75: 8, 76: 7, 16: self.multiprocessors}[attribute], ctypes.c_int)

    def cuDevicePrimaryCtxRetain(self, out, device: int):
        put(out, 1)

    def cuCtxPushCurrent(self, context):
        self.context_depth += 1

    def cuCtxPopCurrent(self, out):
        self.context_depth -= 1

    def cuStreamCreate(self, out, flags: int):
        self.new(out, SimpleNamespace())

    def cuEventCreate(self, out, flags: int):
        self.new(out, SimpleNamespace(time_s=None, stream=None))

    def cuStreamDestroy(self, handle):
        del self.objects[handle]

    cuEventDestroy = cuModuleUnload = cuGraphDestroy = cuGraphExecDestroy = cuStreamDestroy

    def cuStreamSynchronize(self, stream):
        return self.drain()

    cuEventSynchronize = cuStreamSynchronize

    def cuEventQuery(self, event):
        return NOT_READY if self.stalled else self.drain()

    def cuEventRecord(self, handle, stream):
        event = self.objects[handle]
        event.stream, event.time_s = stream, None
        idle = not self.queue
        self.submit(lambda: setattr(event, "time_s", time.perf_counter()))
        if idle:
            self.drain()

    def cuEventElapsedTime(self, out, begin, end):
        put(out, 1000 * (self.objects[end].time_s - self.objects[begin].time_s), ctypes.c_float)

    def cuStreamWaitEvent(self, stream, event, flags: int):
        self.stream_waits.append((self.objects[event].stream, stream))

    def cuMemAlloc(self, out, size):
        block = np.full(size, POISON, np.uint8)
        self.allocations[block.ctypes.data] = block
        put(out, block.ctypes.data)

    def cuMemGetInfo(self, free, total):
        put(total, 2**33)
        put(free, 2**33 - sum(block.size for block in self.allocations.values()))

    def cuMemFree(self, address):
        assert not self.queue, "memory was freed under queued work"
        del self.allocations[address]

    def cuMemHostAlloc(self, out, size, flags: int):
        block = np.full(size, POISON, np.uint8)
        self.pinned[block.ctypes.data] = block
        put(out, block.ctypes.data)

    def cuMemFreeHost(self, address):
        assert self.capture is None, "memory was freed during a capture"
        del self.pinned[address]

    def cuMemcpyAsync(self, target, source, size, stream):
        self.submit(lambda: ctypes.memmove(target, source, size), MEMCPY, ends=(source, target))

    def cuGraphMemcpyNodeGetParams(self, node, out):
        copy = bindings.CUDA_MEMCPY3D(_ptr=out)
        copy.srcMemoryType = copy.dstMemoryType = bindings.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.srcDevice, copy.dstDevice = self.objects[node].ends

    def cuPointerGetAttribute(self, out, attribute: int, address):
        blocks = {**self.allocations, **self.pinned}
        return 0 if any(0 <= address - start < block.size for start, block in blocks.items()) else INVALID_VALUE

    def cuMemsetD8Async(self, target, value: int, size, stream):
        self.submit(lambda: ctypes.memset(target, value & 0xFF, size))

    def cuModuleLoadData(self, out, image):
        assert ctypes.string_at(image, 4) == b"\x7fELF"
        self.new(out, SimpleNamespace())

    def cuModuleGetFunction(self, out, module, name):
        assert ctypes.string_at(name).decode() in self.library.arities
        self.new(out, SimpleNamespace(name=ctypes.string_at(name).decode()))

    def cuLaunchKernel(
        self, function, x: int, y: int, z: int, threads: int, ty: int, tz: int, shared: int, stream, pointers, extra
    ):
        assert (y, z, ty, tz, shared, extra) == (1, 1, 1, 1, 0, 0)
        self.submit(self.kernel(function, x, threads, pointers))

    def cuStreamBeginCapture(self, stream, mode: int):
        assert mode == bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        self.capture = Graph()

    def cuStreamEndCapture(self, stream, out):
        self.new(out, self.capture)
        self.capture = None

    def cuGraphCreate(self, out, flags: int):
        self.new(out, Graph())

    def cuGraphGetNodes(self, graph, out, count):
        nodes = self.objects[graph].nodes
        for position, node in enumerate(nodes if out else []):
            self.new(out + 8 * position, node)
        put(count, len(nodes))

    def cuGraphNodeGetType(self, node, out):
        put(out, self.objects[node].kind, ctypes.c_int)

    def cuGraphConditionalHandleCreate(self, out, graph, context, default: int, flags: int):
        self.objects[graph].conditions.append(value := ctypes.c_uint(POISON))
        put(out, ctypes.addressof(value))

    def cuGraphAddChildGraphNode(self, out, graph, dependencies, count, child):
        self.add(out, graph, dependencies, count, GRAPH, graph=self.objects[child])

    def cuGraphAddKernelNode(self, out, graph, dependencies, count, address):
        given = bindings.CUDA_KERNEL_NODE_PARAMS(_ptr=address)
        assert (given.gridDimY, given.gridDimZ, given.blockDimY, given.blockDimZ) == (1, 1, 1, 1)
        work = self.kernel(int(given.func), given.gridDimX, given.blockDimX, int(given.kernelParams))
        self.add(out, graph, dependencies, count, KERNEL, work=work, label=self.objects[int(given.func)].name)

    def cuGraphAddNode(self, out, graph, dependencies, fourth, fifth, sixth):
        count, address = (fifth, sixth) if bindings.CUDA_VERSION >= 13000 else (fourth, fifth)
        assert bindings.CUgraphNodeParams(_ptr=address).type == CONDITIONAL
        start = address + 16  # past the type and three reserved words: handle, type and size, bodies, context
        handle, type_and_size, _, context = words(start, 4)
        assert type_and_size >> 32 == 1 and context == 1
        (condition,) = (value for value in self.objects[graph].conditions if ctypes.addressof(value) == handle)
        node = self.add(
            out, graph, dependencies, count, CONDITIONAL, condition=condition, loops=type_and_size & 0xFF == 1
        )
        node.work = ctypes.c_uint64()
        node.graph = self.new(ctypes.addressof(node.work), Graph())
        put(start + 16, ctypes.addressof(node.work))

    def cuGraphInstantiateWithFlags(self, out, handle, flags):
        graph = self.objects[handle]
        conditionals = [node for node in graph.walk() if node.kind == CONDITIONAL]
        for owner in [graph, *(node.graph for node in conditionals)]:
            assert len(owner.conditions) == sum(node.kind == CONDITIONAL for node in owner.nodes), "an unused handle"
        for node in conditionals:
            kinds = {inner.kind for inner in node.graph.walk()}
            assert KERNEL in kinds and HOST not in kinds
        self.executables.append(graph)
        self.new(out, SimpleNamespace(graph=graph))

    def cuGraphUpload(self, executable, stream):
        pass

    def cuGraphLaunch(self, executable, stream):
        graph = self.objects[executable].graph
        self.submit(lambda: self.orders.add(self.replay(graph)))
