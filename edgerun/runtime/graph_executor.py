"""Runs the plan as one CUDA graph whose conditions are set on the GPU. A frame is one launch."""

from functools import partial

import numpy as np

from edgerun.backends.base import Call
from edgerun.devices.graph_nodes import Node, StageGraph
from edgerun.errors import CaptureError
from edgerun.plan import Array, Run
from edgerun.runtime.guard import DeviceGuard, Guard
from edgerun.runtime.lowering import lower
from edgerun.runtime.workspace import STAMPS_BYTES, WORD_BYTES, Workspace


class GraphExecutor:
    name = "graph"

    def __init__(self, workspace: Workspace, guarded: bool) -> None:
        engine = workspace.engine
        if workspace.device.kind != "cuda":
            raise CaptureError("a CUDA graph needs a GPU")
        if not engine.can_record:
            raise CaptureError(f"{engine.name} cannot be captured")
        from edgerun.devices import cuda_graph

        cuda_graph.require_conditional_nodes(engine.gpu)
        self._instantiate = partial(cuda_graph.instantiate, engine.gpu, stage_graphs=workspace.record_stages())
        self._guard = DeviceGuard(workspace) if guarded else None
        self._launch = self._instantiate(lower(workspace, self._guard.address if self._guard else None))
        self._words_bytes = workspace.routes.word_count * WORD_BYTES

    def stage_call(self, run: Run) -> Call:
        """One stage as the frame's graph runs it, for timing."""
        return self._instantiate([Node(StageGraph(run.name), ())])

    def launch(self, guard: Guard) -> None:
        if self._guard:
            self._guard.upload(guard)
        self._launch()

    def route_words(self, header: Array) -> list[int]:
        """`header` is the frame's words and clock stamps, as downloaded."""
        if self._guard:
            self._guard.follow_clock(*header[-STAMPS_BYTES:].view(np.int64).tolist())
        words: list[int] = header[: self._words_bytes].view(np.int32).tolist()
        return words
