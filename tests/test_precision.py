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
