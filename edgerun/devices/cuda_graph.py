"""CUDA graphs through the driver API: capturing a stage, checking it, and building the frame's graph from nodes."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver

from edgerun.devices import kernels, upload
from edgerun.devices.cuda import CudaDevice, KernelArguments, call
from edgerun.devices.graph_nodes import Conditional, CopyAndSet, Node, SetCondition, StageGraph
from edgerun.devices.kernels import Launch
from edgerun.errors import CaptureError, EngineError

_TYPES = driver.CUgraphNodeType
_ALLOWED_IN_A_BODY = {
    _TYPES.CU_GRAPH_NODE_TYPE_KERNEL,
    _TYPES.CU_GRAPH_NODE_TYPE_EMPTY,
    _TYPES.CU_GRAPH_NODE_TYPE_MEMCPY,
    _TYPES.CU_GRAPH_NODE_TYPE_MEMSET,
    _TYPES.CU_GRAPH_NODE_TYPE_GRAPH,
}


def require_conditional_nodes(device: CudaDevice) -> None:
    if not device.has_conditional_nodes:
        raise CaptureError(f"conditional graph nodes need CUDA 12.4, and the driver has {device.cuda_version}")


@contextmanager
def no_collection() -> Iterator[None]:
    """Collecting an old runtime or engine frees CUDA memory, and that call would void this thread's capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@no_collection()
def capture(device: CudaDevice, enqueue: Callable[[], None]) -> int:
    """What `enqueue` puts on the device's stream, as a graph. Other threads' CUDA calls stay legal meanwhile."""
    call(driver.cuStreamBeginCapture, device.stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
    try:
        enqueue()
    except BaseException:
        status, graph = driver.cuStreamEndCapture(device.stream)
        if status == driver.CUresult.CUDA_SUCCESS:
            driver.cuGraphDestroy(graph)
        raise
    return int(device.own(call(driver.cuStreamEndCapture, device.stream), driver.cuGraphDestroy))


def forbidden_node(graph: Any) -> str | None:
    """The first thing in a captured graph that a conditional body may not hold. The driver would not say which."""
    count = call(driver.cuGraphGetNodes, graph, 0)[1]
    for node in call(driver.cuGraphGetNodes, graph, count)[0] if count else ():
        kind = call(driver.cuGraphNodeGetType, node)
        if kind not in _ALLOWED_IN_A_BODY:
            return f"a {kind.name.removeprefix('CU_GRAPH_NODE_TYPE_')} node"
        if kind == _TYPES.CU_GRAPH_NODE_TYPE_MEMCPY and _copies_pageable_memory(node):
            return "a copy of pageable host memory"
        if kind == _TYPES.CU_GRAPH_NODE_TYPE_GRAPH and (
            found := forbidden_node(call(driver.cuGraphChildGraphNodeGetGraph, node))
        ):
            return found
    return None


def _copies_pageable_memory(node: Any) -> bool:
    copy, kinds = call(driver.cuGraphMemcpyNodeGetParams, node), driver.CUmemorytype
    ends = [(copy.srcMemoryType, copy.srcHost, copy.srcDevice), (copy.dstMemoryType, copy.dstHost, copy.dstDevice)]
    # A copy that left its direction to the driver has unified ends, whose addresses stand in the device's fields.
    addresses = [
        host if kind == kinds.CU_MEMORYTYPE_HOST else int(unified)
        for kind, host, unified in ends
        if kind in (kinds.CU_MEMORYTYPE_HOST, kinds.CU_MEMORYTYPE_UNIFIED)
    ]
    # The driver knows the type of every address but pageable ones.
    return any(
        driver.cuPointerGetAttribute(driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)[0]
        != driver.CUresult.CUDA_SUCCESS
        for address in addresses
    )


def instantiate(device: CudaDevice, nodes: Sequence[Node], stage_graphs: Mapping[str, int]) -> Callable[[], None]:
    """Build the frame's graph. Returns what launches it."""
    try:
        graph = device.own(call(driver.cuGraphCreate, 0), driver.cuGraphDestroy)
        _GraphWriter(device, stage_graphs, {}).add(graph, nodes)
        executable = device.own(call(driver.cuGraphInstantiate, graph, 0), driver.cuGraphExecDestroy)
        call(driver.cuGraphUpload, executable, device.stream)
    except EngineError as error:
        raise CaptureError(f"the driver refuses the frame's graph: {error}") from error
    return lambda: call(driver.cuGraphLaunch, executable, device.stream)


@dataclass
class _GraphWriter:
    device: CudaDevice
    stage_graphs: Mapping[str, int]
    conditions: dict[int, Any]

    def add(self, graph: Any, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if isinstance(node.action, Conditional):
                handle = call(driver.cuGraphConditionalHandleCreate, graph, self.device.context, 0, 0)
                self.conditions[node.action.condition] = handle
        added: list[Any] = []
        for node in nodes:
            action, after = node.action, [added[position] for position in node.after]
            if isinstance(action, StageGraph):
                child = self.stage_graphs[action.run_name]
                added.append(call(driver.cuGraphAddChildGraphNode, graph, after or None, len(after), child))
            elif isinstance(action, Conditional):
                added.append(self._add_conditional(graph, after, action))
            else:
                added.append(self._add_kernel(graph, after, self._launch(action)))

    def _launch(self, action: Launch | SetCondition | CopyAndSet) -> Launch:
        if isinstance(action, Launch):
            return action
        if isinstance(action, SetCondition):
            return action.launch(int(self.conditions[action.condition]))
        if len(action.copies) == 1 and not action.settings:
            return kernels.copy(*action.copies[0])
        copies = [(target, source, kernels.chunk_count(size_bytes)) for target, source, size_bytes in action.copies]
        settings = [(int(self.conditions[condition]), *rest) for condition, *rest in action.settings]
        return Launch("copy_and_set_ifs", 1, (self._table(copies), len(copies), self._table(settings), len(settings)))

    def _table(self, rows: Sequence[tuple[int, ...]]) -> int:
        if not rows:
            return 0
        table = np.array(rows, np.uint64)
        upload(self.device, address := self.device.allocate(table.nbytes), table)
        return address

    def _add_kernel(self, graph: Any, after: list[Any], launch: Launch) -> Any:
        parameters, arguments = driver.CUDA_KERNEL_NODE_PARAMS(), KernelArguments(launch.arguments)
        parameters.func = self.device.function(launch.kernel)
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = launch.blocks, 1, 1
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = launch.threads, 1, 1
        parameters.kernelParams = arguments.address
        return call(driver.cuGraphAddKernelNode, graph, after or None, len(after), parameters)

    def _add_conditional(self, graph: Any, after: list[Any], action: Conditional) -> Any:
        kinds, parameters = driver.CUgraphConditionalNodeType, driver.CUgraphNodeParams()
        parameters.type = _TYPES.CU_GRAPH_NODE_TYPE_CONDITIONAL
        parameters.conditional.handle = self.conditions[action.condition]
        parameters.conditional.type = kinds.CU_GRAPH_COND_TYPE_WHILE if action.loops else kinds.CU_GRAPH_COND_TYPE_IF
        parameters.conditional.size = 1
        parameters.conditional.ctx = self.device.context
        edge_data = [None] if driver.CUDA_VERSION >= 13000 else []  # CUDA 13 added this argument
        node = call(driver.cuGraphAddNode, graph, after or None, *edge_data, len(after), parameters)
        self.add(parameters.conditional.phGraph_out[0], action.body)
        return node
