"""Work on persistent inputs alone runs when they change, and only then."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same, eager, floats, poison_temporaries

import edgerun
from edgerun.bundle import open_bundle
from edgerun.nn import check, gated
from edgerun.runtime.verify import verify

torch.manual_seed(0)
LAYER = torch.nn.Linear(8, 8)
FRAME = {"x": floats(8, 8), "lens": np.abs(floats(8, 8, seed=1)), "on": np.array(True)}


def model(x, lens, on):
    check(lens >= 0, "a bad lens")
    rays = lens.sqrt()
    # The gate's result starts as the set-up's own tensor, which the frame must not write.
    mixed = gated(on, lambda rays: rays + x * LAYER(rays).cumsum(0), rays, name="camera")
    return {"mixed": mixed, "rays": rays}


@pytest.fixture
def bundle(export):
    return export(model, FRAME, persistent=["lens"])


def count_setups(runtime, monkeypatch):
    setup, runs = runtime.workspace.setup, []
    run_steps = setup.run_steps
    monkeypatch.setattr(setup, "run_steps", lambda: runs.append(run_steps()))
    return runs


@pytest.mark.parametrize("choice", [{"device": "cpu"}, {"dispatch": "host"}, {"dispatch": "graph"}])
def test_it_runs_once_for_each_new_value(choice, bundle, simulated_gpu, monkeypatch):
    plan = open_bundle(bundle).plan
    in_setup = sum(plan.stages[run.stage].multiply_adds for run in plan.setup_steps)
    assert in_setup == sum(stage.multiply_adds for stage in plan.stages.values()) > 0
    with edgerun.load(bundle, precision="fp32", **choice) as runtime:
        runs, other = count_setups(runtime, monkeypatch), FRAME["lens"] * 3
        lenses = [(FRAME["lens"], 1), (None, 1), (FRAME["lens"].copy(), 1), (other, 2), (None, 2), (FRAME["lens"], 3)]
        for seed, (lens, count) in enumerate(lenses):
            inputs = {"x": floats(8, 8, seed=seed), "on": np.array(seed != 2)} | (
                {} if lens is None else {"lens": lens}
            )
            held = inputs.get("lens", other if seed > 3 else FRAME["lens"])
            poison_temporaries(runtime)
            assert_same(runtime.run(inputs).outputs, eager(model, {**inputs, "lens": held}))
            assert len(runs) == count
        assert verify(runtime).problem is None


def test_a_change_is_seen_in_the_same_array_and_on_the_device(bundle, simulated_gpu):
    with edgerun.load(bundle, precision="fp32") as runtime:
        buffer, remote = runtime.input_buffer("lens"), FRAME["lens"].copy()
        on_device = SimpleNamespace(__cuda_array_interface__={**remote.__array_interface__, "version": 3})
        for gain, (array, given) in enumerate([(buffer, buffer)] * 2 + [(remote, on_device)] * 2, 1):
            array[:] = gain * FRAME["lens"]
            assert_same(runtime.run({**FRAME, "lens": given}).outputs, eager(model, {**FRAME, "lens": array}))
        # The buffer still holds a value that was seen before the device's.
        assert_same(runtime.run({**FRAME, "lens": buffer}).outputs, eager(model, {**FRAME, "lens": buffer}))


def test_a_failed_check_stands_until_the_input_is_mended(bundle):
    with edgerun.load(bundle, device="cpu") as runtime:
        for inputs in ({**FRAME, "lens": -FRAME["lens"]}, {"x": FRAME["x"], "on": False}):
            with pytest.raises(edgerun.CheckError, match="a bad lens"):
                runtime.run(inputs)
        assert_same(runtime.run(FRAME).outputs, eager(model, FRAME))


def test_an_interrupt_leaves_no_old_results_beside_a_new_input(bundle, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    changed = {**FRAME, "lens": FRAME["lens"] + 1}
    with edgerun.load(bundle, device="cpu") as runtime:
        runtime.run(FRAME)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(runtime.workspace.setup, "run_steps", interrupt)
            runtime.run(changed)
        assert_same(runtime.run({"x": FRAME["x"], "on": True}).outputs, eager(model, changed))


def test_rows_under_a_capacity_and_an_input_that_is_never_given(export):
    def counted(x, marks, marks_count, spare, on):
        return x + marks.sum() / marks_count + gated(on, spare.exp, name="spare", otherwise=torch.zeros(2))

    example = {"x": floats(2), "marks": np.ones(3, "f"), "spare": floats(2), "on": True}
    with edgerun.load(export(counted, example, capacities={"marks": 4}, persistent=["marks", "spare"])) as runtime:
        for marks in ([6, 0], [6, 0, 0]):
            frame = runtime.run({"x": np.zeros(2, "f"), "marks": np.array(marks, "f"), "on": False})
            assert frame.outputs["output"].tolist() == [6 / len(marks)] * 2
        assert runtime.workspace.plan.setup_step_count == 1


def test_work_on_a_large_fill_moves_only_where_the_set_up_needs_it(export):
    def filled(x, lens):
        wide = torch.ones(()).expand(20_000, 8)
        return x + (LAYER(wide) * lens).sum(0) + (wide.cos() * x).sum(0)

    inputs = {"x": floats(8), "lens": floats(8, seed=1)}
    with edgerun.load(export(filled, inputs, persistent=["lens"]), device="cpu") as runtime:
        plan = runtime.workspace.plan
        assert [plan.tensors[name].shape for run in plan.setup_steps for name in run.outputs] == [(8,)]
        assert_same(runtime.run(inputs).outputs, eager(filled, inputs), 1e-3)
