"""What a release stored must open in every later one. Never regenerate these files; add new ones beside them."""

import numpy as np
import pytest
from helpers import ROOT

import edgerun
from edgerun.runtime.verify import verify


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_format_1_bundle_runs(precision):
    with edgerun.load(ROOT / "tests/stored/bundle_format_1", device="cpu", precision=precision) as runtime:
        assert verify(runtime).problem is None
        for total in (0.5, 1):
            frame = runtime.run({"points": np.ones((2, 4), "f"), "gain": 1}, budget=1)
            assert frame.outputs["next_total"].tolist() == [total] * 4
            assert frame.route == {"layer": 0, "tokens": 2, "halve": 2}


def test_a_format_1_calibration_is_found():
    with edgerun.load(ROOT / "tests/stored/bundle_format_1", device="cpu", deadline_ms=60_000, strict=True) as runtime:
        assert runtime.run({"points": np.ones((2, 4), "f"), "gain": 1}).budget in (1, 2)
