"""Walks the plan and reads each predicate on the host: for the CPU, old drivers and uncapturable engines."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from edgerun.backends.base import Call
from edgerun.plan import Array, Copy, If, Run, Step, While
from edgerun.runtime.guard import UNGUARDED, Guard
from edgerun.runtime.workspace import Workspace


class HostExecutor:
    name = "host"

    def __init__(self, workspace: Workspace, guarded: bool) -> None:
        self._workspace = workspace
        self._zeros = [0] * workspace.routes.word_count
        self._words = list(self._zeros)
        self._flag: Array | None = None
        self._guarded, self._guard = guarded, UNGUARDED
        self._calls = self._compile(workspace.plan.frame_steps)

    def warm(self) -> None:
        """Run every branch, or only the first example's where all would take a CPU many frames' time."""
        space = self._workspace
        if space.device.kind == "cpu" and any(stage.is_huge for stage in space.plan.stages.values()):
            space.load_example()
            self.launch(UNGUARDED)
        else:
            for _ in space.rehearse():
                pass

    def stage_call(self, run: Run) -> Call:
        return self._workspace.calls[run.name]

    def launch(self, guard: Guard) -> None:
        self._guard = guard
        self._words[:] = self._zeros
        for call in self._calls:
            call()

    def route_words(self, header: Array) -> list[int]:
        return self._words

    def _compile(self, steps: Sequence[Step]) -> list[Call]:
        """Steps become closures once, so that a frame spends no time on looking anything up."""
        space, calls = self._workspace, []
        for position, step in enumerate(steps):
            if isinstance(step, Run):
                calls.append(space.calls[step.name])
            elif isinstance(step, Copy):
                calls.append(partial(space.device.copy, *space.copy_arguments(step)))
            else:
                calls.append(self._if(step, steps[position - 1]) if isinstance(step, If) else self._while(step))
        return calls

    def _reader(self, tensor: str, index: int) -> Callable[[], int]:
        device, address = self._workspace.device, self._workspace.address(tensor) + index
        if device.kind == "cpu":
            return partial(device.mirror(address, 1).data.__getitem__, 0)
        flag = self._flag = device.mirror(address, 1) if self._flag is None else self._flag

        def download() -> int:
            device.copy(flag.ctypes.data, address, 1)
            device.synchronize()
            return int(flag[0])

        return download

    def _decider(self, step: If, previous: Step) -> Callable[[], int]:
        read, words, routes = self._reader(step.predicate, step.index), self._words, self._workspace.routes
        if not (self._guarded and step.optional):
            return read
        if step.kind == "else":
            assert isinstance(previous, If)
            return partial(words.__getitem__, routes.count_word(previous))
        position, cut = routes.guard_position(step), routes.extra_word(step)

        def read_in_time() -> int:
            if not read():
                return False
            words[cut] = int(self._guard.closes(position, time.monotonic_ns()))
            return not words[cut]

        return read_in_time

    def _if(self, step: If, previous: Step) -> Call:
        read, body, words = self._decider(step, previous), self._compile(step.body), self._words
        routes, wanted = self._workspace.routes, step.kind != "else"
        count, choice = routes.count_word(step), routes.extra_word(step) if step.kind == "arm" else None

        def run() -> None:
            if bool(read()) == wanted:
                words[count] += 1
                if choice is not None:
                    words[choice] = step.label + 1
                for call in body:
                    call()

        return run

    def _while(self, step: While) -> Call:
        read, body, words = self._reader(step.predicate, 0), self._compile(step.body), self._words
        count = self._workspace.routes.count_word(step)

        def run() -> None:
            for _ in range(step.max_trips):
                if not read():
                    break
                words[count] += 1
                for call in body:
                    call()

        return run
