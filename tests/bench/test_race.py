"""The race's machinery on a small model: on the CPU, and on the simulated GPU. No time is asserted."""

import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import floats
from torch import nn

import edgerun
from benchmarks import performance_page
from benchmarks.race import entrants, onnx_peers, smollm_workload, timing, torch_peers
from benchmarks.race.entrants import ENTRIES, Entry, admit, warm_outputs
from benchmarks.race.own_entrants import edgerun_entrant, host_dispatch, static_route
from benchmarks.race.running import race
from benchmarks.race.terms import CannotRun, Case, Track, Workload
from benchmarks.result_files import save_result
from edgerun.nn import gated, pruned, repeat, switch, top_mask

WIDTH = 8


class Adaptive(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, budget):
        chosen, keep = top_mask(x[0, :3], budget), x[:, 0] > 0
        hidden = x * x.new_tensor([2.0] * WIDTH)
        for index, layer in enumerate(self.layers):
            hidden = gated(chosen[index], layer, hidden, name=f"layer{index}")
        hidden = switch(keep[1].long(), [torch.sin, torch.cos], hidden, name="wave")
        total = pruned(lambda kept, valid: (kept * valid[:, None]).sum(0), hidden, keep, buckets=[2, 4], name="rows")
        return {"total": total}


@pytest.fixture(scope="module")
def workload():
    torch.manual_seed(0)
    frames = [{"x": floats(6, WIDTH, seed=seed)} for seed in range(3)]
    for frame, kept in zip(frames, (1, 3, 6), strict=True):
        frame["x"][:, 0] = np.where(np.arange(6) < kept, 1, -1)
    arguments = {"model": Adaptive().eval(), "inputs": frames, "budgets": [1, 3]}
    return Workload("small", "A test", arguments, frames, [1, 3], needs_autocast=True)


@pytest.fixture(scope="module")
def bundle(workload, tmp_path_factory):
    return edgerun.export(path=tmp_path_factory.mktemp("race") / "m.edgerun", **workload.export_arguments)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    threads = torch.get_num_threads()
    monkeypatch.setattr(timing, "_TRIAL_S", 0)
    monkeypatch.setattr(timing, "_LONGEST_SETTLE_S", 0)
    monkeypatch.setattr("benchmarks.race.solo._PRODUCTS", 1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def track(workload, bundle):
    with edgerun.load(bundle, device="cpu") as runtime:
        yield Track(workload, runtime, torch.device("cpu"), bundle.parent)


def admitted(track, name, limit_s=None):
    return admit(track, name, warm_outputs(track, edgerun_entrant(track)), limit_s)


def test_a_race_on_the_cpu_reaches_the_page(workload, bundle, tmp_path, monkeypatch):
    names = ["host-dispatch", "static-route", "eager", "onnxruntime", "dense-graph", "tensorrt"]
    result = race(workload, "cpu", names, 0, bundle=bundle)
    unable = {name for name, entry in result["entrants"].items() if entry["status"] != "raced"}
    assert unable == {"host-dispatch", "tensorrt"}
    assert all(row["median_ms"].keys() == {"edgerun", *names} - unable for row in result["budgets"])
    assert result["budgets"][1]["gflops"] == 3 * result["budgets"][0]["gflops"] > 0
    monkeypatch.setenv("OUT", str(tmp_path))
    save_result("race_small_CPU", result | {"command": "race"})
    page = performance_page.page(tmp_path)
    assert "### `small` on" in page and "`tensorrt` cannot run: it needs a GPU." in page and str(bundle) not in page


@pytest.mark.parametrize("name", ["eager", "dense-graph", "cond-graph", "onnxruntime"])
def test_peers_agree_in_fp16(track, name, monkeypatch):
    monkeypatch.setattr(track.runtime, "precision", "fp16")
    _, record = admitted(track, name)
    if record["status"] == "cannot run" and name == "cond-graph":
        pytest.skip(record["reason"])
    assert record["status"] == "raced" and 1e-5 < record["difference"] < 1e-2


def test_a_model_cast_whole_to_fp16_takes_a_float32_image(track, monkeypatch):
    monkeypatch.setattr(track.runtime, "precision", "fp16")
    whole = replace(track, workload=replace(track.workload, needs_autocast=False))
    model = torch_peers._placed(whole, nn.Sequential(nn.Conv2d(3, 4, 1), nn.LayerNorm(2)))
    assert model(torch.ones(1, 3, 2, 2)).dtype == torch.float16


@pytest.mark.parametrize("name", ["dense-compiled", "torch-compile"])
def test_compiled_peers_trace(track, name, monkeypatch):
    """Through Dynamo only: Inductor would take a minute."""
    compile_with = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model, mode=None, **more: compile_with(model, backend="eager", **more))
    with torch._dynamo.config.patch(recompile_limit=8, accumulated_recompile_limit=256):
        assert admitted(track, name)[1]["status"] == "raced"


def test_the_dense_peer_runs_every_layer_and_the_conditional_one_skips(track):
    pytest.importorskip("torch._higher_order_ops.cudagraph_conditional_nodes")
    peers, calls = [torch_peers.dense_graph(track, fused=False), torch_peers.conditional_graph(track)], []
    hooks = [layer.register_forward_hook(lambda *_: calls.append(1)) for layer in track.workload.model.layers]
    for peer, layers in zip(peers, (3, 1), strict=True):
        calls.clear()
        peer(Case(1, 0))()
        assert len(calls) == layers
    for hook in hooks:
        hook.remove()


def test_tensorrt_rtx_builds_the_if_model(track, monkeypatch):
    trt = pytest.importorskip("tensorrt_rtx")
    monkeypatch.setattr(track.runtime, "precision", "fp16")
    assert onnx_peers.build_engine(track, trt, trt.Logger(trt.Logger.ERROR)).nbytes > 0


def refuse(error):
    raise error


@pytest.mark.parametrize(
    ("make", "status", "reason"),
    [
        (lambda track: lambda case: lambda: {"total": np.zeros(WIDTH)}, "disagrees", "differs by 1, over 0.005"),
        (lambda track: lambda case: lambda: {"total": np.full(WIDTH, np.nan)}, "disagrees", "differs by nan"),
        (lambda track: refuse(CannotRun("no room")), "cannot run", "no room"),
        (lambda track: refuse(OSError("cannot read /some/where/model.onnx")), "failed", "OSError: cannot read model"),
        (lambda track: time.sleep(60), "out of time", "not set up in"),
    ],
)
def test_an_entrant_that_is_wrong_or_absent_is_recorded_and_not_timed(track, monkeypatch, make, status, reason):
    monkeypatch.setitem(entrants.ENTRIES, "odd", Entry(make, True, True))
    entrant, record = admitted(track, "odd", limit_s=0.05 if status == "out of time" else None)
    assert (entrant, record["status"]) == (None, status) and record["reason"].startswith(reason)


def test_a_peer_that_threads_make_wrong_races_on_one_and_says_so(track, monkeypatch):
    def wrong(track):
        return lambda case: lambda: {"total": np.zeros(WIDTH)}

    monkeypatch.setitem(entrants.ENTRIES, "odd", entrants.ENTRIES["onnxruntime"]._replace(make=wrong))
    entrant, record = admitted(track, "odd")
    assert entrant and record["status"] == "raced" and record["reason"].startswith("on one thread, since")


def test_entrants_meet_the_same_frames_in_a_shifting_order(monkeypatch):
    log = []
    monkeypatch.setattr(timing, "time_ms", lambda entrant, case: log.append((entrant, case)) or 100.0)
    timing.interleave({"a": "a", "b": "b"}, [4], 2, 0)
    assert [f"{name}{case.frame}" for name, case in log[1:]] == ["a0", "b0", "b1", "a1", "a0", "b0"]


def test_own_entrants_on_a_simulated_gpu(workload, bundle, tmp_path, simulated_gpu):
    with edgerun.load(bundle, precision="fp32") as runtime:
        track = Track(workload, runtime, torch.device("cpu"), tmp_path)
        expected, graphs = warm_outputs(track, edgerun_entrant(track)), len(simulated_gpu.executables)
        static = static_route(track)
        assert len(simulated_gpu.executables) - graphs > 3
        assert not any(node.condition for graph in simulated_gpu.executables[graphs:] for node in graph.walk())
        for entrant, one_launch in ((static, True), (host_dispatch(track), False)):
            for case in workload.cases:
                simulated_gpu.calls.clear()
                np.testing.assert_array_equal(entrant(case)()["total"], expected[case]["total"])
                assert (simulated_gpu.calls["cuGraphLaunch"] == 1) == one_launch


def test_a_peer_that_is_missing_leaves_the_fastest_peer_unmeasured(
    workload, bundle, tmp_path, monkeypatch, simulated_gpu
):
    """edgerun is on the simulated GPU and its peer on the CPU, so only the page's logic is tested."""
    monkeypatch.setenv("OUT", str(tmp_path))
    result = race(
        replace(workload, name="swan"), "cuda", ["host-dispatch", "eager"], 0, bundle=bundle, precision="fp32"
    )
    assert result["dispatch"] == "graph" and all(row["launch_us"] > 0 for row in result["budgets"])

    def row(start):
        save_result("race_swan_simulated", result | {"command": "race"})
        return next(line for line in performance_page.page(tmp_path).splitlines() if line.startswith(f"| {start}"))

    result["budgets"][0]["over_edgerun"]["eager"], result["budgets"][1]["over_edgerun"]["eager"] = 5.0, 3.0
    assert "3x | **missed**" in row("Eager") and "3x | met" in row("The fastest") and "not measured" in row("p99.9")
    result["entrants"]["torch-compile"] = {"peer": ENTRIES["torch-compile"].is_peer, "status": "failed", "reason": ""}
    assert "not measured" in row("The fastest")


def test_the_page_is_in_step_with_the_results():
    assert performance_page.PAGE.read_text("utf-8") == performance_page.page(), (
        "run python -m benchmarks.performance_page"
    )


def test_generation_is_raced_against_transformers_on_the_same_layers(monkeypatch):
    small = {"vocab_size": 64, "hidden_size": 72, "intermediate_size": 16, "num_hidden_layers": 3}
    monkeypatch.setattr(smollm_workload, "_SHAPE", smollm_workload._SHAPE | small | {"initializer_range": 0.3})
    monkeypatch.setattr(smollm_workload, "_BUDGETS", [2, 3])
    monkeypatch.setattr(smollm_workload, "_ANSWER_TOKENS", 4)
    result = race(smollm_workload.workload("smollm"), "cpu", ["static-route", "eager", "dense-graph"], 0)
    assert [entry["status"] for entry in result["entrants"].values()] == ["raced", "raced", "raced", "cannot run"]


def test_every_entrant_starts_a_frame_from_the_initial_state():
    class Remembering(nn.Module):
        def forward(self, x, total, budget):
            return {"next_total": gated(budget > 1, torch.sin, total + x, name="layer")}

    frames = [{"x": floats(4, seed=seed)} for seed in range(2)]
    arguments = {"inputs": {**frames[0], "total": floats(4)}, "budgets": [1, 2], "state": {"total": "next_total"}}
    workload = Workload("state", "A test", {"model": Remembering(), **arguments}, frames, [1, 2])
    result = race(workload, "cpu", ["static-route", "eager", "onnxruntime"], 0)
    assert {entry["status"] for entry in result["entrants"].values()} == {"raced"}


def test_the_static_route_follows_a_loop_whose_trips_differ(simulated_gpu):
    class Alternating(nn.Module):
        def forward(self, x, budget):
            def step(carry):
                trip, x = carry
                return (trip + 1, switch(1 - trip % 2, [torch.sin, torch.exp], x, name="wave")), trip + 1 < budget

            return {"y": repeat(step, (torch.zeros_like(budget), x), max_steps=3, name="loop")[1]}

    frames = [{"x": floats(4)}]
    workload = Workload("loop", "A test", {"model": Alternating(), "inputs": frames, "budgets": [2, 3]}, frames, [2, 3])
    for device in ("cpu", "cuda"):
        assert race(workload, device, ["static-route"], 0)["entrants"]["static-route"]["status"] == "raced"
