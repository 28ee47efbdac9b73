"""What an exported decision does, on the CPU and as a graph on the simulated GPU."""

import numpy as np
import pytest
import torch
from helpers import assert_same, eager, floats, poison_temporaries, steps_of

import edgerun
from edgerun.bundle import open_bundle
from edgerun.nn import check, gated, pruned, repeat, switch, top_mask
from edgerun.plan import Copy, If, Run


@pytest.fixture
def both(simulated_gpu):
    def runtimes(bundle):
        for device in ("cpu", "cuda"):
            with edgerun.load(bundle, device=device, precision="fp32") as runtime:
                assert runtime.dispatch == ("graph" if device == "cuda" else "host")
                yield runtime

    return runtimes


def test_a_skipped_branch_never_runs_and_its_nans_never_leak(export, both, simulated_gpu):
    bundle = export(lambda x, on: gated(on, torch.log, x * 2, name="log") + 1, {"x": -np.ones(4, "f"), "on": False})
    for runtime in both(bundle):
        for on in (True, False, True, False):
            before = simulated_gpu.tensorrt.runs
            frame = runtime.run({"x": -np.ones(4, "f"), "on": on})
            np.testing.assert_array_equal(frame.outputs["output"], np.full(4, np.nan if on else -1))
            assert frame.route == {"log": on}
            if runtime.dispatch == "graph":
                assert simulated_gpu.tensorrt.runs - before == 2 + on


def test_pruning_is_exact_at_every_count(export, both):
    def attend(kept, valid):
        scores = (kept[0] @ kept[0].T).masked_fill(~valid, -1e4)
        return scores.softmax(-1) @ kept[1]

    def model(keys, values, keep):
        total = pruned(lambda kept, valid: kept.sum(0), values, keep, buckets=[4], name="sum")
        return {
            "rows": pruned(attend, (keys, values), keep, buckets=[4, 8], name="attend", scatter=True),
            "total": total,
        }

    keys, values = floats(12, 3), floats(12, 5, seed=1)
    for runtime in both(export(model, {"keys": keys, "values": values, "keep": np.ones(12, bool)})):
        for count in (12, 0, 1, 4, 5, 8, 9, 3):
            keep = np.random.default_rng(count).permutation(12) < count
            spoiled = np.where(keep[:, None], values, np.float32("nan"))
            poison_temporaries(runtime)
            frame = runtime.run({"keys": keys, "values": spoiled, "keep": keep})
            rows = np.zeros_like(values)
            rows[keep] = torch.tensor(keys[keep] @ keys[keep].T).softmax(-1).numpy() @ values[keep]
            assert_same(frame.outputs, {"rows": rows, "total": values[keep].sum(0)})
            assert frame.route["attend"] == min(size for size in (4, 8, 12) if size >= count)


class Residuals(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.other = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32)

    def in_place(self, h):
        h += self.shared(h)
        return h

    def forward(self, x, scores, budget):
        on, h = top_mask(scores, budget), x * 2
        h = gated(on[0], self.in_place, h, name="first")
        h = gated(on[1], self.in_place, h, name="second")
        h = gated(on[2], lambda h: h + self.other(h), h, name="third")
        h += 1
        return switch(budget % 2, [torch.relu_, torch.sigmoid_], h, name="last")


def test_in_place_residuals_and_a_layer_under_two_gates(export, both):
    model, x = Residuals(), floats(3, 32)
    bundle = export(model, {"x": x, "scores": floats(3)}, budgets=[0, 1, 2, 3])
    for runtime in both(bundle):
        for seed in range(16):
            inputs = {"x": x, "scores": floats(3, seed=seed)}
            frame = runtime.run(inputs, budget=seed % 4)
            assert_same(frame.outputs, eager(model, inputs, budget=seed % 4))
            assert frame.route.pop("last") == seed % 2
            assert sum(frame.route.values()) == frame.budget == seed % 4

    runs, plan = {run.name: run.stage for run in steps_of(bundle, Run)}, open_bundle(bundle).plan
    assert runs["shared#2"] == runs["shared"] != runs["other"]
    assert not any(isinstance(step, Copy) for step in plan.steps), "a skip must move nothing"
    assert len({step.predicate for step in steps_of(bundle, If) if step.kind == "gate"}) == 1


def test_a_bad_index_or_a_failed_check_fails_that_frame_alone(export, both):
    def guarded(x):
        check(x.sum() < 100, "the sum is too large")
        return x + 1

    def model(x, arm, row, divisor):
        chosen = switch(arm, [torch.neg, guarded], x, name="arm")
        return repeat(lambda h: (h + x[row].sum() + row.sum() // divisor, False), chosen, max_steps=2, name="loop")

    good = {"x": floats(4), "arm": np.int64(1), "row": np.array([-1]), "divisor": np.int64(1)}
    bad = [
        ({"arm": np.int64(2)}, r"switch 'arm' is outside 0\.\.1"),
        ({"arm": np.int64(-(2**40))}, "switch 'arm'"),
        ({"row": np.array([4])}, "index of Gather.* out of range"),
        ({"row": np.array([2**32])}, "out of range"),
        ({"row": np.array([-5])}, "out of range"),
        ({"divisor": np.int64(0)}, "divides an integer by zero"),
        ({"x": np.full(4, 50, "f"), "row": np.array([4])}, "the sum is too large"),
    ]
    for runtime in both(export(model, good)):
        for change, message in bad:
            with pytest.raises(edgerun.CheckError, match=message):
                runtime.run(good | change)
            assert_same(runtime.run(good).outputs, eager(model, good))
        assert runtime.run(good | {"x": np.full(4, 50, "f"), "arm": np.int64(0)}).route == {"loop": 1, "arm": 0}


def test_a_gate_that_only_checks_and_a_loop_with_a_dict_carry(export, both):
    def step(carry):
        carry["x"], carry["n"] = gated(carry["n"] % 2 == 0, torch.sin, carry["x"], name="even"), carry["n"] + 1
        return carry, carry["n"] < carry["stop"]

    def model(x, stop):
        gated(stop > 3, lambda: check(x[0] > 0, "negative") or (), name="audit", otherwise=())
        return repeat(step, {"x": x, "n": torch.tensor(0), "stop": stop}, max_steps=5, name="loop")["x"]

    for runtime in both(export(model, {"x": np.ones(2, "f"), "stop": 1})):
        for stop, trips in ((0, 1), (3, 3), (9, 5)):
            frame = runtime.run({"x": [1, 2], "stop": stop})
            assert frame.route == {"audit": stop > 3, "loop": trips, "even": (trips + 1) // 2}
            assert_same(frame.outputs, eager(model, {"x": np.float32([1, 2]), "stop": stop}))
        runtime.run({"x": [-1, 2], "stop": 2})
        with pytest.raises(edgerun.CheckError, match="negative"):
            runtime.run({"x": [-1, 2], "stop": 4})


def test_state_advances_only_after_a_clean_and_finite_frame(export, both):
    def model(x, total, previous):
        check(x[0] != 13, "unlucky")
        return {"next_total": total + x, "next_previous": total}

    example = {"x": np.ones(1, "f"), "total": np.full(1, 10, "f"), "previous": np.zeros(1, "f")}
    for runtime in both(export(model, example, state={"total": "next_total", "previous": "next_previous"})):
        assert runtime.run({"x": [1]}).outputs == {"next_total": 11, "next_previous": 10}
        with pytest.raises(edgerun.CheckError):
            runtime.run({"x": [13]})
        assert not runtime.run({"x": [np.nan]}).state_advanced
        assert runtime.run({"x": [2]}).outputs == {"next_total": 13, "next_previous": 11}
        runtime.reset()
        assert runtime.run({"x": [2]}).outputs["next_total"] == 12
        with pytest.raises(edgerun.InputError, match="filled by the runtime"):
            runtime.run(example)


def test_capacities_persistent_inputs_and_absent_sensors(export, both):
    def model(points, points_count, gain, image, has_image):
        seen = gated(has_image, lambda: image.float().mean(), name="camera", otherwise=torch.zeros(()))
        return {"sum": points.sum() * gain + seen, "count": points_count + 0}

    frame = {
        "points": np.ones((3, 2), "f"),
        "gain": np.float32(2),
        "image": np.full((2, 2), 8, np.uint8),
        "has_image": True,
    }
    for runtime in both(export(model, frame, capacities={"points": 5}, persistent=["gain"])):
        with pytest.raises(edgerun.InputError, match="'gain' is missing"):
            runtime.run({"points": frame["points"], "has_image": False})
        assert runtime.run(frame | {"points": np.ones((5, 2), "f")}).outputs == {"sum": 28, "count": 5}
        for rows in (2, 0):
            assert runtime.run({"points": np.ones((rows, 2), "f"), "has_image": False}).outputs == {
                "sum": 4 * rows,
                "count": rows,
            }
        with pytest.raises(edgerun.InputError, match="'image' was left out"):
            runtime.run({"points": frame["points"], "has_image": True})
        with pytest.raises(edgerun.InputError, match="6 rows, over its capacity of 5"):
            runtime.run(frame | {"points": np.ones((6, 2), "f")})


def test_two_sensors_get_two_lanes_and_a_chain_reuses_its_bytes(export):
    layer = torch.nn.Linear(64, 64)

    def model(a, b, on):
        for index in range(6):
            a = gated(on[index], layer, a.sin(), name=f"a{index}")
        for index in range(6):
            b = gated(on[index], layer, b.cos(), name=f"b{index}")
        return a + b

    with edgerun.load(
        export(model, {"a": floats(64, 64), "b": floats(64, 64), "on": np.ones(6, bool)}), device="cpu"
    ) as runtime:
        space = runtime.workspace
    lanes = {step.name: lane for step, lane in zip(space.plan.steps, space.schedule.lanes, strict=True)}
    assert lanes["a5"] != lanes["b5"]
    assert space.arena.size_bytes < 8 * 64 * 64 * 4
