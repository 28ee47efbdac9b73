"""PyTorch four ways: eager, compiled, with nothing skipped as one graph, and with conditional nodes."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.race.terms import Arrays, CannotRun, Case, Entrant, Timed, Track
from benchmarks.race.timing import fastest, thread_counts
from benchmarks.race.torch_decisions import Branch, KeptConstants, conditional, deciding_by, masked
from benchmarks.race.torch_io import Tensors, host_tensors, on_host, static_entrant, static_inputs

_WARM_RUNS = 3
_RECOMPILE_LIMIT = 256  # at the default of 8, layers of many shapes would fall back to eager


def eager(track: Track) -> Entrant:
    model = _placed(track, track.workload.unpadded or track.workload.model)
    variants = [_called(track, model, False, torch.inference_mode, threads) for threads in thread_counts(track)]
    return fastest(track, variants)


def compiled(track: Track) -> Entrant:
    """On the padded model, whose few shapes suit CUDA graphs. Each gate breaks the graph."""
    torch._dynamo.config.recompile_limit = _RECOMPILE_LIMIT
    torch._dynamo.config.accumulated_recompile_limit = _RECOMPILE_LIMIT**2
    mode = "reduce-overhead" if track.on_gpu else None
    if own := track.workload.self_compiling:
        return _called(track, _placed(track, own), False, torch.no_grad, max(thread_counts(track)))
    model = torch.compile(_placed(track, track.workload.model), mode=mode, dynamic=False)

    def step(**arguments: Tensor) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return model(**arguments)

    return _called(track, step, True, torch.no_grad, max(thread_counts(track)))


def dense_graph(track: Track, fused: bool) -> Entrant:
    """`fused` passes the whole network through Inductor before it is captured."""
    inputs, forward = static_inputs(track), _undecided(track)
    run: Callable[[], Tensors] = partial(forward, masked, inputs)
    if fused:
        run()  # makes the constants, which the trace then holds
        traced = make_fx(lambda tensors: forward(masked, tensors))(inputs)
        run = torch.no_grad()(partial(torch.compile(traced, dynamic=False, fullgraph=True), inputs))
    return static_entrant(track, inputs, _captured(track, run, run, nullcontext))


def conditional_graph(track: Track) -> Entrant:
    if torch.__version__ < "2.12":  # it compares as a version
        raise CannotRun(f"torch {torch.__version__} cannot capture torch.cond; that takes 2.12")
    from torch._higher_order_ops.cudagraph_conditional_nodes import CUDAGraphCaptureControlFlowOpDispatchMode

    inputs, forward = static_inputs(track), _undecided(track)
    run, every_branch = partial(forward, conditional, inputs), partial(forward, masked, inputs)
    return static_entrant(track, inputs, _captured(track, run, every_branch, CUDAGraphCaptureControlFlowOpDispatchMode))


def _placed(track: Track, model: nn.Module) -> nn.Module:
    """On the device, with its weights already in the race's precision, so that no frame casts them."""
    if not track.half and not track.on_gpu:
        return model
    torch.backends.cudnn.benchmark = True
    model = copy.deepcopy(model).requires_grad_(False)
    for part in model.modules():
        if track.half and (not track.workload.needs_autocast or isinstance(part, nn.Linear | nn.Conv2d)):
            part.half()
        if isinstance(part, nn.Conv2d):
            part.weight.data = part.weight.contiguous(memory_format=torch.channels_last)
            if not track.workload.needs_autocast:  # an image reaches the first layer as float32
                part.register_forward_pre_hook(lambda layer, inputs: inputs[0].to(layer.weight.dtype))
    return model.to(track.device)


def _autocast(track: Track) -> AbstractContextManager[Any]:
    if not (track.half and track.workload.needs_autocast):
        return nullcontext()
    return torch.autocast(track.device.type, torch.float16, cache_enabled=False)


def _called(track: Track, model: Callable[..., Any], padded: bool, no_grad: Callable[[], Any], threads: int) -> Entrant:
    hosted = host_tensors(track, padded)

    def prepare(case: Case) -> Timed:
        given = hosted(case)
        torch.set_num_threads(threads)

        def frame() -> Arrays:
            with no_grad(), _autocast(track):
                arguments = {name: tensor.to(track.device, non_blocking=True) for name, tensor in given.items()}
                return on_host(track, model(**arguments))

        return frame

    return prepare


def _undecided(track: Track) -> Callable[[Branch, Tensors], Tensors]:
    model, constants = _placed(track, track.workload.model), KeptConstants()

    def forward(branch: Branch, inputs: Tensors) -> Tensors:
        with torch.no_grad(), _autocast(track), constants, deciding_by(branch):
            return dict(model(**inputs))

    return forward


def _captured(
    track: Track, run: Callable[[], Tensors], warm: Callable[[], object], mode: Callable[[], Any]
) -> Callable[[], Tensors]:
    """`run` as one CUDA graph. The CPU has none, and runs it as it is."""
    stream = torch.cuda.Stream() if track.on_gpu else None
    if stream is None:
        warm()
        return run
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(_WARM_RUNS):
            warm()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"), mode():
        outputs = run()

    # The graph holds only addresses, so `run` must keep its weights and constants alive.
    def replay(owner: object = run) -> Tensors:
        graph.replay()
        return outputs

    return replay
