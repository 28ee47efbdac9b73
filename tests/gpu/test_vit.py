import json
import statistics
from collections import Counter

import imagenet
import pytest
import torch
from helpers import as_module, assert_same, count_driver_calls, eager
from transformers import ViTConfig, ViTForImageClassification
from vit import BudgetedViT

import edgerun

pytestmark = pytest.mark.gpu
INPUTS = {"image": imagenet.generated_photograph()}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """ViT-B/16 from its configuration, with random weights."""
    torch.manual_seed(0)
    model = BudgetedViT(ViTForImageClassification(ViTConfig(num_labels=1000))).eval()
    return model, edgerun.export(as_module(model), tmp_path_factory.mktemp("vit") / "m", INPUTS, budgets=[1, 3, 6, 12])


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 1e-2), ("fp32", 1e-4)])
def test_one_launch_a_frame_with_gates_flipping(precision, tolerance, exported, record_property):
    model, bundle = exported
    expected = {budget: eager(model, INPUTS, budget=budget) for budget in (12, 1, 6, 3)}
    outputs, medians_ms = {}, {}
    for dispatch in ("graph", "host"):
        with edgerun.load(bundle, dispatch=dispatch, precision=precision) as runtime:
            for budget in [*expected] * 2:
                with count_driver_calls(calls := Counter()):
                    frame = runtime.run(INPUTS, budget=budget)
                assert calls["cuGraphLaunch"] == (dispatch == "graph") and sum(frame.route.values()) == budget
                assert_same(frame.outputs, expected[budget], tolerance)
                assert_same(frame.outputs, outputs.setdefault(budget, frame.outputs), tolerance / 5)
            medians_ms[dispatch] = {
                budget: statistics.median(runtime.run(INPUTS, budget=budget).latency_ms for _ in range(50))
                for budget in expected
            }
            record_property("engine", runtime.engine)
    record_property("median_ms", json.dumps(medians_ms))
