"""A frame that fails, for whatever reason, leaves the state whole and the next frame right."""

import itertools
import linecache
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from models_in_onnx import parse

import edgerun
from edgerun.power import Limits

# The two states swap places, so a copy of one without the other shows.
MODEL = """m (float x, int64 i, float a, float b) => (float next_a, float next_b) {
    one = Gather (ones, i)
    step = Mul (x, one)
    next_a = Add (b, step)
    next_b = Add (a, step)
}"""
GOOD = {"x": 1.0, "i": 0}


@pytest.fixture(params=["cpu", "simulated gpu"])
def runtime(request, export):
    example = {**GOOD, "a": 0.0, "b": 1000.0}
    bundle = export(parse(MODEL, ones=np.ones(2, "f")), example, state={"a": "next_a", "b": "next_b"})
    if request.param != "cpu":
        request.getfixturevalue("simulated_gpu")
    with edgerun.load(bundle, device="cpu" if request.param == "cpu" else "cuda") as loaded:
        yield loaded


def frames_so_far(runtime):
    """Runs one more good frame."""
    found = [float(value) for value in runtime.run(GOOD).outputs.values()]
    count = min(found)
    assert found == ([count + 1000, count] if count % 2 else [count, count + 1000])
    return count


def test_bad_frames_between_good_ones_change_nothing(runtime):
    bad = [{**GOOD, "i": 2}, {"x": 1.0}, {**GOOD, "x": [1.0]}, *({**GOOD, "x": x} for x in (np.nan, np.inf, -np.inf))]
    for count, inputs in enumerate(bad, 1):
        try:
            assert not runtime.run(inputs).state_advanced
        except (edgerun.CheckError, edgerun.InputError):
            assert np.isfinite(inputs["x"])
        assert frames_so_far(runtime) == count


def test_an_interrupt_at_any_line_of_a_frame_advances_all_of_the_state_or_none(runtime):
    count = 0
    for allowed in itertools.count():
        lines = itertools.count()

        def interrupt(frame, event, argument, lines=lines, allowed=allowed):
            # Python runs no signal handler between a block's last line and its `__exit__`; a trace function would.
            if event == "line" and not source_line(frame).startswith("with ") and next(lines) == allowed:
                raise KeyboardInterrupt
            return interrupt if "edgerun/runtime" in frame.f_code.co_filename else None

        earlier = sys.gettrace()
        sys.settrace(interrupt)
        try:
            runtime.run(GOOD)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(earlier)
        count, before = frames_so_far(runtime), count
        assert count - before in (1, 2)
    assert allowed > 50


def source_line(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()


@pytest.mark.parametrize("runtime", ["cpu"], indirect=True)
def test_threads_take_turns_with_the_state_and_a_close_refuses_the_rest(runtime):
    def frame(number):
        if number == 300:
            runtime.close()
        try:
            return frames_so_far(runtime) if number % 3 else runtime.run({**GOOD, "i": 2})
        except edgerun.CheckError:
            return None
        except edgerun.InputError as error:
            assert "closed" in str(error)

    with ThreadPoolExecutor(4) as pool:
        counts = sorted(filter(None, pool.map(frame, range(400))))
    assert len(counts) > 150 and counts == list(range(1, len(counts) + 1))


def test_a_run_beside_a_launch_is_refused_and_takes_nothing_from_it(runtime):
    runtime.launch(GOOD)
    with ThreadPoolExecutor(1) as pool, pytest.raises(edgerun.InputError, match="already running"):
        pool.submit(runtime.run, GOOD).result()
    assert runtime.wait().outputs["next_b"] == 1


def test_a_numpy_limit_becomes_a_python_float():
    assert type(Limits(deadline_ms=np.float32(50)).deadline_ms) is float


def test_masked_values_are_refused(runtime):
    with pytest.raises(edgerun.InputError, match="masked"):
        runtime.run({**GOOD, "x": np.ma.array(1, "f", mask=True)})
    assert runtime.run({**GOOD, "x": np.ma.array(1, "f")}).outputs["next_b"] == 1
