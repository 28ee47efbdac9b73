"""FP16 placement. The torch engine on the CPU really stores and rounds in FP16."""

import numpy as np
import onnx
import pytest
import torch
from helpers import eager, floats, relative_error

import edgerun
from edgerun.bundle import open_bundle
from edgerun.nn import gated

WIDTH = 320


def run_half(bundle, inputs):
    with edgerun.load(bundle, engine="torch", precision="fp16", device="cpu") as runtime:
        return runtime.run(inputs)


def operator_types(bundle):
    """Each operator's name and the type of its first input, over all FP16 stages."""
    found = []
    for stage in open_bundle(bundle).plan.stages.values():
        graph = onnx.load(bundle / stage.files["fp16"], load_external_data=False).graph
        types = {
            info.name: info.type.tensor_type.elem_type for info in [*graph.input, *graph.value_info, *graph.output]
        }
        found += [(node.op_type, onnx.TensorProto.DataType.Name(types.get(node.input[0], 0))) for node in graph.node]
    return found


def layers(count):
    torch.manual_seed(0)
    return [torch.nn.Linear(WIDTH, WIDTH).requires_grad_(False) for _ in range(count)]


def test_layers_run_in_fp16_and_the_decision_does_not(export):
    stem, body, head = layers(3)
    score = torch.nn.Linear(WIDTH, 1)

    def model(x):
        h = stem(x).relu()
        return head(gated(score(h.mean(0, keepdim=True)).tanh() > -2, lambda h: h + body(h), h, name="g"))

    inputs = {"x": floats(8, WIDTH)}
    bundle = export(model, inputs)
    types = operator_types(bundle)
    assert types.count(("Gemm", "FLOAT16")) == 3 and ("Relu", "FLOAT16") in types
    assert {("ReduceMean", "FLOAT"), ("Gemm", "FLOAT"), ("Tanh", "FLOAT"), ("Greater", "FLOAT")} <= set(types)
    assert any(tensor.half for tensor in open_bundle(bundle).plan.tensors.values())
    assert 1e-5 < relative_error(run_half(bundle, inputs).outputs["output"], eager(model, inputs)["output"]) < 1e-2


FIRST, SECOND = layers(2)
HAZARDS = {
    "overflow": lambda x, on: SECOND(FIRST(x) * 1e5 / 1e5),
    "overflow behind a closed gate": lambda x, on: SECOND(
        gated(on, lambda h: SECOND(h * 1e6) * 1e-6, FIRST(x), name="g")
    ),
    "overflow across stages": lambda x, on: SECOND(gated(on, torch.neg, FIRST(x) * 1e6, name="g")) * 1e-6,
    "underflow": lambda x, on: SECOND(FIRST(x) * 1e-7 * 1e7),
    "epsilon": lambda x, on: SECOND((h := FIRST(x).relu()) / (h + 1e-9)).sum() * 0 + SECOND(x),
    "masked row": lambda x, on: SECOND(
        (FIRST(x) + (x[:, :1] > 0) * torch.finfo(torch.float32).min).softmax(-1) * WIDTH
    ),
    "coordinates": lambda x, on: SECOND(((x * 50 + 3000) - (x * 50 + 3000).floor()) + FIRST(x) * 0),
}


@pytest.mark.parametrize("hazard", HAZARDS)
def test_fp16_is_safe(hazard, export):
    model, x = HAZARDS[hazard], floats(8, WIDTH)
    bundle = export(model, {"x": x, "on": False})
    inputs = {"x": floats(8, WIDTH, seed=1), "on": True}
    assert relative_error(run_half(bundle, inputs).outputs["output"], eager(model, inputs)["output"]) < 1e-2
    assert ("Gemm", "FLOAT16") in operator_types(bundle)


def test_cell_indices_are_exact(export):
    def model(points, transform):
        return ((points @ transform + 54) / 0.15).floor().long()

    inputs = {"points": floats(70_000, 3) * 20, "transform": np.eye(3, dtype="f")}
    np.testing.assert_array_equal(
        run_half(export(model, inputs), inputs).outputs["output"], eager(model, inputs)["output"]
    )


@pytest.mark.parametrize(("visible", "half"), [(4000, True), (0, False)])
def test_attention_on_many_masked_keys_is_fp16_throughout_unless_a_row_sees_none(visible, half, export):
    def model(query, keys, seen):
        mask = torch.where(seen, 0.0, -1e4)
        return torch.nn.functional.scaled_dot_product_attention(query, keys, keys + 1, mask[None])

    inputs = {"query": floats(1, 64, 32) / 20, "keys": floats(1, 5000, 32, seed=1), "seen": np.arange(5000) < visible}
    bundle = export(model, inputs)
    graph = onnx.load(bundle / next(iter(open_bundle(bundle).plan.stages.values())).files["fp16"]).graph
    producers = {node.output[0]: node for node in graph.node}
    path = [next(node for node in reversed(graph.node) if node.op_type == "MatMul")]
    for _ in range(3):
        path.append(producers[path[-1].input[0]])
    assert ([node.op_type for node in path] == ["MatMul", "Softmax", "Add", "MatMul"]) == half
    assert (("Softmax", "FLOAT16") in operator_types(bundle)) == half
    assert relative_error(run_half(bundle, inputs).outputs["output"], eager(model, inputs)["output"]) < 2e-3


@pytest.mark.parametrize("of_features", [True, False])
def test_a_large_mean_of_features_is_moved_in_fp16_and_one_of_raw_inputs_is_not(of_features, export):
    def model(x, slot, cell, on):
        sums = torch.zeros(256, WIDTH).index_add(0, slot, FIRST(x) if of_features else x)
        means = sums / torch.ones(256, 1).index_add(0, slot, torch.ones(len(x), 1))
        return SECOND(gated(on, torch.neg, means.index_select(0, cell), name="g"))

    inputs = {"x": floats(900, WIDTH), "slot": np.arange(900) % 256, "cell": np.arange(999) % 256, "on": True}
    bundle = export(model, inputs)
    assert (("Gather", "FLOAT16") in operator_types(bundle)) == of_features
    assert relative_error(run_half(bundle, inputs).outputs["output"], eager(model, inputs)["output"]) < 2e-3
