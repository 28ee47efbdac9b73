"""Moves a peer's inputs and outputs as edgerun does: through pinned memory, with one wait a frame."""

from collections.abc import Callable, Mapping
from functools import cache

import torch
from torch import Tensor

from benchmarks.race.terms import Arrays, Case, Entrant, Timed, Track
from benchmarks.race.timing import thread_counts

Tensors = Mapping[str, Tensor]


def host_tensors(track: Track, padded: bool) -> Callable[[Case], Tensors]:
    @cache
    def tensors(case: Case) -> Tensors:
        plain = {name: torch.from_numpy(array) for name, array in track.workload.arguments(case, padded).items()}
        return {name: tensor.pin_memory() for name, tensor in plain.items()} if track.on_gpu else plain

    return tensors


def on_host(track: Track, outputs: Tensors) -> Arrays:
    copies = {name: tensor.to("cpu", non_blocking=True) for name, tensor in outputs.items()}
    if track.on_gpu:
        torch.cuda.current_stream().synchronize()
    return {name: tensor.numpy() for name, tensor in copies.items()}


def static_inputs(track: Track) -> Tensors:
    arguments = track.workload.arguments(track.workload.cases[-1], padded=True)
    return {name: torch.tensor(array, device=track.device) for name, array in arguments.items()}


def static_entrant(track: Track, inputs: Tensors, run: Callable[[], Tensors]) -> Entrant:
    """`run` reads `inputs`, which stay at their addresses."""
    hosted = host_tensors(track, padded=True)

    def prepare(case: Case) -> Timed:
        given = hosted(case)
        torch.set_num_threads(max(thread_counts(track)))

        def frame() -> Arrays:
            for name, tensor in given.items():
                inputs[name].copy_(tensor, non_blocking=True)
            return on_host(track, run())

        return frame

    return prepare
