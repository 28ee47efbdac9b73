"""Batches of short clips. Each clip starts with an empty history, as a route does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from edgerun.models.vla.drives import Drive
from edgerun.models.vla.history import Observation, Waypoints
from edgerun.models.vla.vocabulary import END, Vocabulary

NO_WORD = -100  # cross_entropy leaves it out


class Lesson(NamedTuple):
    """One frame of every clip in a batch."""

    seen: Observation
    plan: Waypoints
    words: Tensor  # (batch, longest + 1): the explanation and its end token

    @property
    def text(self) -> Tensor:
        """What the model reads while it predicts `words`."""
        return self.words[:, :-1].clamp(min=END)


@dataclass(frozen=True)
class Clips:
    drive: Callable[[int], Drive]
    drive_count: int
    vocabulary: Vocabulary
    batch_size: int
    frames: int
    stride: int  # between the frames at which a clip may start

    def __call__(self, rng: np.random.Generator) -> list[Lesson]:
        drives = [self.drive(index) for index in rng.integers(self.drive_count, size=self.batch_size).tolist()]
        starts = [self.stride * int(rng.integers((len(drive) - self.frames) // self.stride + 1)) for drive in drives]
        return [self._lesson(drives, [start + step for start in starts]) for step in range(self.frames)]

    def _lesson(self, drives: Sequence[Drive], frames: Sequence[int]) -> Lesson:
        pairs = list(zip(drives, frames, strict=True))
        inputs = [drive.inputs(frame) for drive, frame in pairs]
        seen = Observation(*(torch.from_numpy(np.stack([one[name] for one in inputs])) for name in Observation._fields))
        route_m = torch.from_numpy(np.stack([drive.route_m[frame] for drive, frame in pairs]))
        speed_m = torch.from_numpy(np.stack([drive.speed_m[frame] for drive, frame in pairs]))
        sentences = [self.vocabulary.encode(drive.explanations[frame]) for drive, frame in pairs]
        words = np.full((len(pairs), max(map(len, sentences)) + 1), NO_WORD)
        for row, sentence in zip(words, sentences, strict=True):
            if sentence:
                row[: len(sentence) + 1] = [*sentence, END]
        return Lesson(seen, Waypoints(route_m, speed_m), torch.from_numpy(words))
