"""`edgerun bench`. Where a figure is asserted, time is a fake clock that stages advance."""

import json
import sys
import time
from dataclasses import replace
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from helpers import command
from models_in_onnx import parse

import edgerun
from edgerun import cli
from edgerun.backends.onnx_runtime import OnnxRuntimeEngine
from edgerun.bench import Schedule, benchmark, html_report, perfetto_trace, summarise
from edgerun.bench.distribution import distribution, frames_needed
from edgerun.power import Limits, Sample

GATE = "<script>alert(1)</script>&[b]"
STAGE_MS = 10


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three stages: one that always runs, one behind an input flag, and one that budget 2 buys."""
    folder = tmp_path_factory.mktemp("bench")
    model = parse(
        f"""m (float[4] x, bool on, int64 budget) => (float[4] y) {{
            ["/stem/Greater"] rich = Greater (budget, one)
            ["{GATE}"] h = If (on) <
                then_branch = a () => (float[4] t) {{ ["/flagged/Sin"] t = Sin (x) }},
                else_branch = b () => (float[4] e) {{ e = Identity (x) }}>
            ["extra"] y = If (rich) <
                then_branch = c () => (float[4] u) {{ ["/bought/Cos"] u = Cos (h) }},
                else_branch = d () => (float[4] v) {{ v = Identity (h) }}>
        }}""",
        one=np.array(1),
    )
    onnx.save(model, folder / "m.onnx")
    (folder / "frames").mkdir()
    for number, on in enumerate([True, True, False, False]):
        np.savez(folder / f"frames/{number}.npz", x=np.ones(4, "f"), on=on)
    edgerun.export(folder / "m.onnx", folder / "m.edgerun", {"x": np.ones(4, "f"), "on": True}, budgets=[1, 2])
    return folder


@pytest.fixture
def bench(folder, tmp_path, monkeypatch, capsys):
    def run(*options, inputs=("-i", folder / "frames")):
        arguments = ["edgerun", "bench", folder / "m.edgerun", *inputs, "--warmup-ms", 0, *options]
        monkeypatch.setattr(sys, "argv", [str(argument) for argument in arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code, out=out, err=err, json=out[:1] == "{" and json.loads(out))

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def fake_clock(monkeypatch):
    now_ns, bind = [10**12], OnnxRuntimeEngine._bind

    def advance(seconds):
        now_ns[0] += round(seconds * 1e9)

    def slow_bind(engine, site):
        call = bind(engine, site)
        return lambda: (call(), advance(STAGE_MS / 1000))

    monkeypatch.setattr(time, "monotonic_ns", lambda: now_ns[0])
    monkeypatch.setattr(time, "monotonic", lambda: now_ns[0] / 1e9)
    monkeypatch.setattr(time, "sleep", advance)
    monkeypatch.setattr(OnnxRuntimeEngine, "_bind", slow_bind)


def test_percentiles_are_values_that_occurred():
    figures = distribution(range(1000, 0, -1))
    assert [figures[name] for name in ("min", "median", "p90", "p99", "p99_9", "max")] == [
        1,
        500.5,
        900,
        990,
        999,
        1000,
    ]
    assert set(distribution([7.0]).values()) == {7.0}
    assert (frames_needed("p99"), frames_needed("p99_9")) == (459, 4603)


def test_a_sweep_meets_the_same_frames_at_each_budget(bench, fake_clock):
    found = bench("--sweep", "--iterations", 4, "--stages", "--warmup-ms", 25, "--json").json
    assert (found["frames"], found["engine"], found["dispatch"], found["deadline_misses"]) == (
        8,
        "onnxruntime",
        "host",
        0,
    )
    assert [(row["budget"], row["latency_ms"]["min"], row["latency_ms"]["max"]) for row in found["budgets"]] == [
        (1, 10, 20),
        (2, 20, 30),
    ]
    assert found["throughput_qps"] == pytest.approx(50)
    assert (found["compute_ms"]["mean"], found["h2d_ms"]["max"], found["d2h_ms"]["max"]) == (20, 0, 0)
    stages = {stage["name"]: stage["per_frame_ms"] for stage in found["stages"]}
    assert stages == {"stem": 10, "flagged": 5, "bought": 5}
    assert "p99_9" in found["too_few_frames_for"] and found["energy_per_frame_j"] is None


def test_a_late_frame_delays_those_behind_it(bench, fake_clock):
    # Frames take 30, 30, 20 and 20 ms, and arrive every 25: they end 30, 35, 30 and 25 ms after their arrival.
    paced = ["--budget", 2, "--rate-hz", 40, "--iterations", 8, "--json"]
    result = bench(*paced)
    assert (result.status, result.json["latency_ms"]["max"], result.json["device_latency_ms"]["max"]) == (0, 35, 30)
    assert (result.json["deadline_misses"], result.json["longest_miss_run"]) == (6, 3)

    result = bench(*paced, "--deadline-ms", 32, "--no-governor")
    assert (result.status, result.json["longest_miss_run"]) == (1, 1)
    assert result.err.endswith("error: 2 of 8 frames missed the deadline of 32 ms\n")
    assert bench(*paced, "--deadline-ms", 32, "--no-governor", "--max-misses", 2).status == 0


def test_a_deadline_turns_the_governor_on(bench, fake_clock):
    steered, unsteered = (bench("--deadline-ms", 25, flag, "--json") for flag in ("--governor", "--no-governor"))
    assert (steered.status, steered.json["latency_ms"]["max"]) == (0, 20)
    assert (unsteered.status, unsteered.json["latency_ms"]["max"]) == (1, 30)


@pytest.mark.parametrize(
    ("options", "frames"),
    [([], 200), (["--duration-s", 0.06], 4), (["--duration-s", 0.06, "--iterations", 9], 9)],
)
def test_the_run_lasts_until_both_lengths_are_reached(bench, fake_clock, options, frames):
    assert bench("--budget", 1, "--json", *options).json["frames"] == frames


def test_a_model_that_cannot_keep_up_still_ends_on_time(bench, fake_clock):
    assert bench("--budget", 1, "--rate-hz", 1e6, "--duration-s", 0.06, "--json").json["frames"] == 4


def test_energy_and_limits_count_only_readings_from_the_run(folder, fake_clock):
    limits = Limits(power_cap_w=25, temp_limit_c=80)
    run = benchmark(folder / "m.edgerun", (), Schedule(10, rate_hz=10), limits=limits, governed=False)
    start_ns = run.frames[0].arrived_ns
    assert all("unproven" in limit for limit in summarise(replace(run, samples=[]))["broken_limits"])
    readings = [(-1, 99, 99), (10**8, 20, 60), (5 * 10**8, 40, 70)]
    run = replace(
        run, samples=[Sample(watts, temp, mode="MAXN", time_ns=start_ns + ns) for ns, watts, temp in readings]
    )
    summary = summarise(run)
    assert (summary["energy_per_frame_j"], summary["mode"]) == (pytest.approx(3), "MAXN")
    assert summary["broken_limits"] == ["the mean power was 30.0 W, over the limit of 25 W"]
    assert html_report(run, summary).count("<svg") == 5
    counters = [event for event in perfetto_trace(run)["traceEvents"] if event["name"] == "power_w"]
    assert [(event["ts"], event["args"]["value"]) for event in counters] == [(1e5, 20), (5e5, 40)]


def test_a_sensor_is_read_and_closed(folder):
    closed = []
    sensor = SimpleNamespace(name="fake", read=lambda: Sample(12.0, 50.0), close=lambda: closed.append(True))
    run = benchmark(folder / "m.edgerun", (), Schedule(2), open_sensor=lambda: sensor)
    assert {sample.power_w for sample in run.samples} == {12.0} and closed == [True]


def test_names_stay_text_in_the_report_the_trace_and_the_terminal(bench, tmp_path):
    result = bench("--iterations", 8, "--sweep", "--stages", "--report", "r.html", "--trace", "t.json")
    for row in ("Throughput", "Enqueue Time", "H2D Latency", "D2H Latency", "Total Host Walltime", "p99.9*", "bought"):
        assert row in result.out
    tags, attributes, texts, parser = set(), set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, pairs: (tags.add(tag), attributes.update(dict(pairs)))
    parser.handle_data = texts.append
    parser.feed((tmp_path / "r.html").read_text())
    assert GATE in texts and "svg" in tags
    assert not tags & {"script", "link", "img"} and not attributes & {"src", "href"}
    frames = [
        event for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"] if event["name"] == "frame"
    ]
    assert [event["args"]["route"][GATE] for event in frames] == [1, 1, 0, 0] * 4


def test_the_report_stays_small_and_keeps_a_spike(folder, fake_clock):
    run = benchmark(folder / "m.edgerun", (), Schedule(1))
    frames = [replace(run.frames[0], arrived_ns=number * 10**8) for number in range(20_000)]
    frames[12_345] = replace(frames[12_345], latency_ms=100)
    run = replace(run, segments=[replace(run.segments[0], frames=frames)])
    page = html_report(run, summarise(run))
    assert len(page) < 100_000
    assert page.split('<polyline class="line"')[1].split("/>")[0].count(",10.0") == 1  # the top of the chart


@pytest.mark.parametrize("dispatch", ["graph", "host"])
def test_on_a_simulated_gpu(bench, simulated_gpu, dispatch):
    found = bench("--iterations", 4, "--dispatch", dispatch, "--stages", "--json").json
    version = f"{simulated_gpu.driver_version // 1000}.{simulated_gpu.driver_version % 1000 // 10}"
    assert (found["device"], found["dispatch"], found["driver_cuda"]) == ("Simulated GPU", dispatch, version)
    assert [stage["runs_per_frame"] for stage in found["stages"]] == [1, 0.5, 1]
    assert found["memory_bytes"]["gpu_in_use"] >= found["memory_bytes"]["arena"] > 0
    assert all(found[part]["min"] >= 0 for part in ("h2d_ms", "compute_ms", "d2h_ms"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--iterations", 0], "iterations must be 1 or more"),
        (["--duration-s", "inf"], "duration_s must be above 0"),
        (["--warmup-ms", "nan"], "warmup_ms must be from 0"),
        (["--rate-hz", 0], "rate_hz must be a positive number"),
        (["--deadline-ms", -1], "deadline_ms must be a positive number"),
        (["--budget", 1, "--budget", 3], "budget 3 is not offered; choose 1, 2"),
        (["--budget", 1, "--sweep"], "leave --budget out"),
        (["--report", "frame.npz"], "--report must name a .html file"),
        (["--trace", "nowhere/t.json"], "in a folder that exists"),
    ],
)
def test_bad_options_get_one_error(bench, options, message):
    result = bench(*options)
    assert (result.status, result.out, result.err.count("error:")) == (2, "", 1) and message in result.err


def test_a_trace_never_replaces_the_manifest(bench, folder):
    result = bench("--trace", folder / "m.edgerun/manifest.json")
    assert result.status == 2 and "inside the bundle" in result.err


def test_the_base_install_is_enough(folder, tmp_path):
    absent = ["torch", "onnx", "onnx_ir", "cuda", "matplotlib", "PIL", "edgerun.compiler"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from edgerun.cli import main; main()"
    ended = command("-c", script, "bench", folder / "m.edgerun", "--iterations", 2, "--report", tmp_path / "r.html")
    assert ended.returncode == 0, ended.stderr
    assert "the bundle's examples" in ended.stdout and str(folder) not in (tmp_path / "r.html").read_text()
