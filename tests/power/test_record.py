import io
import json
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from edgerun.errors import InputError
from edgerun.power import Decision, Observation, Sample
from edgerun.power.record import Recorder


def write(recorder, time_ns=7, route=None):
    decision, frame = Decision(1, "deadline", 1.25, "MAXN"), Observation(time_ns, 1, 9.5, 8.0, 0.5, True)
    recorder.write(decision, frame, Sample(21.5, 60.0, mode="MAXN"), budget=8, route=route or {}, cut=("b",))


def test_a_line_holds_the_frame_as_it_was_and_no_stale_reading(tmp_path):
    route = {"a": np.int32(1), "b": 0}
    with closing(Recorder(tmp_path / "record")) as recorder:
        write(recorder, route=route)
        route["a"] = 0
        write(recorder, time_ns=10**10)
    first, second = map(json.loads, (tmp_path / "record").read_text().splitlines())
    assert first == {
        "frame": 0,
        "time_ns": 7,
        "budget": 8,
        "reason": "deadline",
        "slowdown": 1.25,
        "route": {"a": 1, "b": 0},
        "cut": ["b"],
        "waited_ms": 0.5,
        "latency_ms": 9.5,
        "power_w": 21.5,
        "temp_c": 60.0,
        "mode": "MAXN",
    }
    assert (second["frame"], second["power_w"], second["temp_c"]) == (1, None, None)


def test_a_stuck_disk_costs_lines_and_never_blocks(caplog):
    stuck, release, written = threading.Event(), threading.Event(), []

    class StuckFile(io.BytesIO):
        def write(self, data):
            stuck.set()
            release.wait()
            written.extend(data.splitlines())

    recorder = Recorder(SimpleNamespace(open=lambda _: StuckFile()), max_pending=3)
    assert stuck.wait(30)
    for _ in range(5):
        write(recorder)
    release.set()
    recorder.close()
    assert (len(written), recorder.dropped) == (3, 2)
    assert "incomplete" in caplog.text


def test_a_full_disk_is_reported_and_fails_no_frame(caplog):
    with closing(Recorder(Path("/dev/full"))) as recorder:
        write(recorder)
    assert "No space left" in caplog.text


def test_a_bad_path_is_refused_at_once(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        Recorder(tmp_path / "absent" / "record")
