"""Work that gates share, rows written in place, and weights that stages share."""

import numpy as np
import onnx
import pytest
import torch
from helpers import assert_same, eager, floats, poison_temporaries, steps_of
from torch import nn

import edgerun
from edgerun.bundle import open_bundle
from edgerun.nn import gated, repeat, switch
from edgerun.plan import If, Run, walk


def operators_in_gates(bundle):
    opened = open_bundle(bundle)
    runs = [run for gate in steps_of(bundle, If) for run in walk(gate.body) if isinstance(run, Run)]
    files = [opened.file(opened.plan.stages[run.stage].files["fp32"]) for run in runs]
    return {node.op_type for file in files for node in onnx.load(file, load_external_data=False).graph.node}


def test_an_index_is_guarded_once_and_fails_only_a_frame_that_uses_it(export):
    def model(x, order, on):
        order = order + 1
        for index in range(3):
            x = gated(on[index], lambda x: x.index_select(0, order).tanh(), x, name=f"layer{index}")
        return x

    good = {"x": floats(4, 3), "order": np.array([2, -1, 1, 0]), "on": np.array([False, True, True])}
    bundle = export(model, good)
    assert operators_in_gates(bundle) == {"Gather", "Tanh"}
    with edgerun.load(bundle, device="cpu") as runtime:
        assert_same(runtime.run(good).outputs, eager(model, good))
        bad = {**good, "order": good["order"] + 1}
        with pytest.raises(edgerun.CheckError, match="out of range"):
            runtime.run(bad)
        np.testing.assert_array_equal(runtime.run({**bad, "on": np.zeros(3, bool)}).outputs["output"], good["x"])


def test_work_on_an_input_that_may_be_left_out_stays_in_its_gates(export):
    def model(x, extra, on):
        for index in range(3):
            x = gated(on, lambda x: x * extra.exp(), x, name=f"layer{index}")
        return x

    with edgerun.load(export(model, {"x": floats(4), "extra": floats(4), "on": True}), device="cpu") as runtime:
        np.testing.assert_array_equal(runtime.run({"x": floats(4), "on": False}).outputs["output"], floats(4))


def assigned(table, key, value):
    table = table.clone()
    table[key] = value
    return table


WRITES = {
    "first axis": lambda table, at, x: table.index_copy(0, at[None], x[:1]),
    "middle axis": lambda table, at, x: assigned(table, (slice(None), at[None]), x[:, :1]),
    "last axis": lambda table, at, x: table.index_copy(2, torch.stack([at, at + 4]), x[..., :2]),
    "two axes": lambda table, at, x: assigned(table, (at[None], slice(None), 7 - at[None]), x[:1, :, 0]),
}


def test_writes_along_any_axis_and_a_table_that_is_still_needed(export, simulated_gpu):
    def model(x, trips):
        def step(carry):
            at, tables, kept, total = carry
            tables = {name: write(tables[name], at, x + at) for name, write in WRITES.items()}
            changed = WRITES["first axis"](kept, at, x * 2)
            return (at + 1, tables, changed, total + (changed - kept).sum(0)), at + 1 < trips

        carry = torch.zeros_like(trips), dict.fromkeys(WRITES, x * 3), x, x[0]
        _, tables, kept, total = repeat(step, carry, max_steps=4, name="loop")
        return {**tables, "kept": kept, "total": total}

    x = floats(4, 9, 8)
    bundle = export(model, {"x": x, "trips": np.array(2)})
    stages = open_bundle(bundle).plan.stages
    in_place = [run.inputs[0] == run.outputs[0] for run in steps_of(bundle, Run) if stages[run.stage].kernel]
    assert sorted(in_place) == [False, True, True, True, True]
    for device in ("cpu", "cuda"):
        with edgerun.load(bundle, device=device, precision="fp32") as runtime:
            for trips in (4, 1, 3):
                poison_temporaries(runtime)
                inputs = {"x": x, "trips": np.array(trips)}
                assert_same(runtime.run(inputs).outputs, eager(model, inputs))


class TwoSizes(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.layer, self.gain = nn.Linear(300, 300), gain

    def forward(self, x, size):
        return switch(
            size, [lambda x: self.layer(x[:1] * self.gain).sum(0), lambda x: self.layer(x).sum(0)], x, name="s"
        )


@pytest.mark.parametrize(("gain", "half"), [(1, True), (1e5, False)])
def test_a_shared_weight_is_fp16_only_if_every_use_can_be(gain, half, export):
    model, inputs = TwoSizes(gain), {"x": floats(5, 300), "size": np.array(0)}
    bundle = export(model, inputs)
    assert [stage.inputs[-1].half for stage in open_bundle(bundle).plan.stages.values() if stage.shared_weights] == [
        half
    ] * 2
    with edgerun.load(bundle, device="cpu", precision="fp16") as runtime:
        for size in np.arange(2):
            assert_same(runtime.run({**inputs, "size": size}).outputs, eager(model, {**inputs, "size": size}), 5e-3)


@pytest.mark.parametrize("rows", [1024, 522, 513])
def test_arithmetic_on_short_rows_is_unchanged_by_regrouping(rows, export):
    def model(points, limit):
        moved = (points - torch.tensor([1.0, 2.0, 3.0])) / torch.tensor([[2.0, 4.0, 8.0]])
        far = moved[..., :1] > limit
        return {"moved": torch.where(far, moved, 0.0), "inside": torch.tensor([0.0, 1.0, -1.0]) < points, "far": far}

    inputs = {"points": floats(1, rows, 3), "limit": np.float32(-0.5)}
    with edgerun.load(export(model, inputs), device="cpu") as runtime:
        assert_same(runtime.run(inputs).outputs, eager(model, inputs), 0)


def test_a_token_needs_no_transposition_and_its_norm_divides(export):
    def model(x):
        x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
        return x.reshape(1, 1, 4, 6).transpose(1, 2).softmax(-1) + x.reshape(4, 6).T.reshape(1, 4, 1, 6)

    inputs = {"x": floats(1, 1, 24)}
    opened = open_bundle(bundle := export(model, inputs))
    (stage,) = opened.plan.stages.values()
    operators = [node.op_type for node in onnx.load(opened.file(stage.files["fp32"])).graph.node]
    assert (operators.count("Transpose"), operators.count("Reciprocal"), operators.count("Div")) == (1, 0, 1)
    with edgerun.load(bundle, device="cpu") as runtime:
        assert_same(runtime.run(inputs).outputs, eager(model, inputs))
