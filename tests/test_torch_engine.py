"""Export and the torch engine against ONNX's own operator test cases."""

import warnings

import numpy as np
import onnx
import pytest
import torch
from helpers import assert_same, eager, floats

import edgerun
from edgerun.backends.torch_engine import TorchEngine
from edgerun.backends.torch_operators import OPERATORS
from edgerun.compiler.support import OPERATOR_TYPES
from edgerun.nn import gated

# From which input on an operator takes settings and not data. The test cases feed those too; export needs them fixed.
FIRST_SETTING = {
    **dict.fromkeys(["CumSum", "Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile", "TopK"], 1),
    **dict.fromkeys(["DequantizeLinear", "InstanceNormalization", "QuantizeLinear", "Trilu", "Unsqueeze"], 1),
    **{name: 1 for name in OPERATOR_TYPES if name.startswith("Reduce")},
}
REWRITTEN = {"BatchNormalization", "Dropout", "Flatten", "Mish", "Squeeze", "Unsqueeze"}
# ONNX has only cases that TensorRT lacks for these two; `test_tensorrt_rtx.py` runs a quantised model.
WITHOUT_A_CASE = {"QuantizeLinear", "DequantizeLinear"}


@pytest.fixture(scope="module")
def onnx_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if len(case.model.graph.node) == 1]


def test_the_engine_has_every_operator_that_export_accepts():
    assert OPERATORS.keys() == OPERATOR_TYPES.keys()


@pytest.mark.parametrize("operator", sorted(OPERATOR_TYPES.keys() - WITHOUT_A_CASE | REWRITTEN))
@pytest.mark.parametrize(
    "build", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["torch", "and tensorrt-rtx"]
)
def test_onnx_operator_cases(operator, build, onnx_cases, export):
    passed, refused = 0, []
    for case in (case for case in onnx_cases if case.model.graph.node[0].op_type == operator):
        model, (arrays, expected) = onnx.ModelProto(), case.data_sets[0]
        model.CopyFrom(case.model)
        if not all(isinstance(array, np.ndarray | np.generic | onnx.TensorProto) for array in [*arrays, *expected]):
            continue
        arrays, expected = (
            [onnx.numpy_helper.to_array(a) if isinstance(a, onnx.TensorProto) else np.asarray(a) for a in side]
            for side in (arrays, expected)
        )
        if operator == "Einsum" and arrays[0].dtype == "float64":  # its cases have no float32
            arrays, expected = ([array.astype("float32") for array in side] for side in (arrays, expected))
            for info in model.graph.input:
                info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        if operator == "LayerNormalization":  # its cases also ask for statistics, which TensorRT lacks
            del model.graph.output[1:], expected[1:]
        named, first = (
            dict(zip([info.name for info in model.graph.input], arrays, strict=True)),
            FIRST_SETTING.get(operator),
        )
        for name in [*named][first:] if first else []:
            model.graph.initializer.append(onnx.numpy_helper.from_array(named.pop(name), name))
        try:
            bundle = export(model, named)
        except (edgerun.ExportError, edgerun.InputError) as error:
            refused.append(f"{case.name}: {error}")
            continue
        with edgerun.load(bundle, engine="torch", device="cpu") as runtime:
            outputs = runtime.run(named).outputs
        for found, wanted in zip(outputs.values(), expected, strict=True):
            assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), case.name
            np.testing.assert_allclose(found, wanted, rtol=case.rtol, atol=max(case.atol, 1e-5), err_msg=case.name)
        if build:
            edgerun.build(bundle, engine="tensorrt-rtx", device="cpu")
        passed += 1
    print(f"{operator}: {passed} passed", *refused, sep="\nrefused ")
    assert passed, refused


def test_layers_that_differ_only_in_weights_share_one_compilation(export, monkeypatch):
    """The compiled path that a GPU takes, here with Inductor's CPU back end."""
    layers = [torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU()) for _ in range(3)]

    def model(x, on):
        for index, layer in enumerate(layers):
            x = gated(on[index], layer, x, name=f"g{index}")
        return x

    compilations, compile_, start = [], torch.compile, TorchEngine.__init__
    monkeypatch.setattr(
        torch, "compile", lambda *given, **options: compilations.append(1) or compile_(*given, **options)
    )
    monkeypatch.setattr(
        TorchEngine, "__init__", lambda self, *given: start(self, *given) or setattr(self, "compiles", True)
    )
    inputs = {"x": floats(4, 32), "on": np.array([True, False, True])}
    with edgerun.load(export(model, inputs), engine="torch", device="cpu") as runtime:
        assert_same(runtime.run(inputs).outputs, eager(model, inputs))
    assert len(compilations) == 1
