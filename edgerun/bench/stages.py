"""Where a frame's time goes: each stage's time alone, and how often the frames ran it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from edgerun.plan import If, Run, Step, While
from edgerun.runtime.workspace import Workspace


@dataclass(frozen=True)
class StageTime:
    name: str
    time_ms: float  # of one run
    runs_per_frame: float

    @property
    def per_frame_ms(self) -> float:
        return self.time_ms * self.runs_per_frame


def step_runs(space: Workspace, words: Sequence[int]) -> Iterator[tuple[Step, int]]:
    """Each step of a frame, and how many times the frame with these route words reached it."""

    def visit(steps: Sequence[Step], runs: int) -> Iterator[tuple[Step, int]]:
        for step in steps:
            yield step, runs
            if isinstance(step, If | While):
                yield from visit(step.body, words[space.routes.count_word(step)])

    return visit(space.plan.frame_steps, 1)


def stage_times(
    space: Workspace, stage_ms: Mapping[str, float], routes_seen: Counter[tuple[int, ...]]
) -> list[StageTime]:
    """In the plan's order."""
    runs: Counter[str] = Counter()
    for words, frames in routes_seen.items():
        for step, count in step_runs(space, words):
            if isinstance(step, Run):
                runs[step.name] += count * frames
    return [StageTime(name, time_ms, runs[name] / routes_seen.total()) for name, time_ms in stage_ms.items()]
