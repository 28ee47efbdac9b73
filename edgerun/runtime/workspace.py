"""A plan laid out on a device: the arena, the scratch, and each stage bound to its addresses and warmed."""

from collections.abc import Iterator

import numpy as np

from edgerun import memory
from edgerun.backends.base import Call, Engine, Site
from edgerun.devices import upload
from edgerun.plan import Copy, Run, walk
from edgerun.route import RouteTable
from edgerun.runtime.setup_work import SetupWork

WORD_BYTES = 4
STAMPS_BYTES = 16  # the GPU's clock at a guarded frame's start and end


class Workspace:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.device, self.plan = engine, engine.device, engine.bundle.plan
        plan = self.plan
        self.schedule = memory.schedule(plan)
        self.arena = memory.plan_arena(plan, self.schedule, engine.precision)
        self.routes = RouteTable(plan)
        self.scratch_bytes = memory.lane_scratch_bytes(plan, self.schedule, engine.prepare)
        # The route's words stand just before the results, so that one copy brings both to the host.
        self.words_bytes = memory.align(self.routes.word_count * WORD_BYTES + STAMPS_BYTES)
        self.words_address = self.device.allocate(self.words_bytes + self.arena.size_bytes)
        self.stamps_address = self.words_address + self.words_bytes - STAMPS_BYTES
        scratch = [self.device.allocate(size_bytes) for size_bytes in self.scratch_bytes]
        self.sites = {
            run.name: Site(
                run, tuple(map(self.address, run.inputs)), tuple(map(self.address, run.outputs)), scratch[lane], lane
            )
            for step, lane in zip(plan.steps, self.schedule.lanes, strict=True)
            for run in walk([step])
            if isinstance(run, Run)
        }
        self.calls: dict[str, Call] = {name: engine.bind(site) for name, site in self.sites.items()}
        self.setup = SetupWork(plan, self.calls)
        self.load_constants(list(plan.constants))

    def address(self, tensor: str) -> int:
        return self.words_address + self.words_bytes + self.arena.offsets[tensor]

    def size_bytes(self, tensor: str) -> int:
        return self.plan.tensors[tensor].size_bytes(self.engine.precision)

    def word_address(self, word: int) -> int:
        return self.words_address + word * WORD_BYTES

    def copy_arguments(self, copy: Copy) -> tuple[int, int, int]:
        """As `Device.copy` takes them."""
        return self.address(copy.target), self.address(copy.source), self.size_bytes(copy.source)

    def load_constants(self, tensors: list[str]) -> None:
        for name in tensors:
            tensor = self.plan.tensors[name]
            array = self.engine.bundle.array(self.plan.constants[name], tensor)
            upload(self.device, self.address(name), np.asarray(array, tensor.numpy_dtype(self.engine.precision)))

    def record_stages(self) -> dict[str, int]:
        """Each call site's CUDA graph, by name."""
        return {run.name: self.engine.record(self.sites[run.name], self.calls[run.name]) for run in self.rehearse()}

    def rehearse(self) -> Iterator[Run]:
        """Run every step once on the first example, whatever the predicates say.

        Each Run is yielded just after it ran, while its inputs are still valid and it can be run again.
        """
        self.load_example()
        yield from self.plan.setup_steps
        for step in walk(self.plan.frame_steps):
            if isinstance(step, Copy):
                self.device.copy(*self.copy_arguments(step))
            elif isinstance(step, Run):
                self.calls[step.name]()
                yield step
                # Scratch for all branches at once would be several times what a frame needs.
                if self.plan.stages[step.stage].is_huge:
                    self.engine.release_scratch()
        self.device.synchronize()

    def load_example(self) -> None:
        """Put the first example in the place of every input."""
        bundle = self.engine.bundle
        self.setup.forget()
        for name, array in bundle.example_inputs(bundle.manifest.examples[0]).items():
            upload(self.device, self.address(self.plan.inputs[name]), array)
        self.setup.run_steps()
