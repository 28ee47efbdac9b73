"""ONNX's own test cases, which the installed package generates, through export and the CPU engines."""

import warnings

import numpy as np
import onnx
import pytest

import edgerun
from edgerun.compiler.support import OPERATOR_TYPES

# From which input on an operator takes settings and not data. The test cases feed those too; export needs them fixed.
FIRST_SETTING = {
    **dict.fromkeys(["CumSum", "Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile", "TopK"], 1),
    **dict.fromkeys(["DequantizeLinear", "InstanceNormalization", "QuantizeLinear", "Trilu", "Unsqueeze"], 1),
    **dict.fromkeys(["AffineGrid", "CenterCropPad", "OneHot"], 1),
    **{name: 1 for name in OPERATOR_TYPES if name.startswith("Reduce")},
}
REWRITTEN = """AffineGrid Attention BatchNormalization BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Dropout
    EyeLike Flatten GRU GroupNormalization LSTM MeanVarianceNormalization Mish OneHot RMSNormalization RNN
    RotaryEmbedding Scan Shrink Squeeze Swish TensorScatter Unsqueeze""".split()  # noqa: SIM905
# ONNX has only cases that TensorRT lacks for these two; `test_tensorrt_rtx.py` runs a quantised model.
WITHOUT_A_CASE = {"QuantizeLinear", "DequantizeLinear"}
SHORT_RUN_CASES = 40  # of one operator


@pytest.fixture(scope="module")
def onnx_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def unpacked(case, first_setting=None):
    """The model, its inputs by name, and the expected outputs."""
    model, (arrays, expected) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    named = dict(zip([info.name for info in model.graph.input], map(as_array, arrays), strict=True))
    for name in [*named][first_setting:] if first_setting else []:
        model.graph.initializer.append(onnx.numpy_helper.from_array(named.pop(name), name))
    return model, named, [as_array(array) for array in expected]


def takes_only_tensors(case):
    return all(
        isinstance(value, np.ndarray | np.generic | onnx.TensorProto) for side in case.data_sets[0] for value in side
    )


def assert_matches(case, bundle, engine, named, expected):
    with edgerun.load(bundle, engine=engine, device="cpu", precision="fp32") as runtime:
        outputs = runtime.run(named).outputs
    for found, wanted in zip(outputs.values(), expected, strict=True):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), case.name
        relative = max(case.rtol, 4e-3 if wanted.dtype == "float16" else 0)
        np.testing.assert_allclose(found, wanted, rtol=relative, atol=max(case.atol, 1e-5), err_msg=case.name)


@pytest.mark.parametrize("operator", sorted(OPERATOR_TYPES.keys() - WITHOUT_A_CASE | {*REWRITTEN}))
@pytest.mark.parametrize(
    "build", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["torch", "and tensorrt-rtx"]
)
def test_operator_cases(operator, build, onnx_cases, export):
    passed, refused = 0, []
    cases = [case for case in onnx_cases if [node.op_type for node in case.model.graph.node] == [operator]]
    for case in filter(takes_only_tensors, cases if build else cases[:SHORT_RUN_CASES]):
        model, named, expected = unpacked(case, FIRST_SETTING.get(operator))
        if operator == "Einsum" and expected[0].dtype == "float64":  # its cases have no float32
            named, expected = {name: x.astype("f") for name, x in named.items()}, [expected[0].astype("f")]
            for info in model.graph.input:
                info.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
        if operator == "LayerNormalization":  # its cases also ask for statistics, which TensorRT lacks
            del model.graph.output[1:], expected[1:]
        try:
            bundle = export(model, named)
        except (edgerun.ExportError, edgerun.InputError) as error:
            refused.append(f"{case.name}: {error}")
            continue
        assert_matches(case, bundle, "torch", named, expected)
        if build:
            edgerun.build(bundle, engine="tensorrt-rtx", device="cpu")
        passed += 1
    print(f"{operator}: {passed} passed", *refused, sep="\nrefused ")
    assert passed, refused


CONTROL_FLOW = {
    "if": None,
    "loop11": None,
    "range_float_type_positive_delta_expanded": None,
    "range_int32_type_negative_delta_expanded": None,
    "affine_grid_2d_expanded": 1,
    "affine_grid_3d_align_corners_expanded": 1,
}


@pytest.mark.parametrize("name", CONTROL_FLOW)
def test_if_and_loop_cases_match(name, onnx_cases, export):
    (case,) = (case for case in onnx_cases if case.name == f"test_{name}")
    model, named, expected = unpacked(case, CONTROL_FLOW[name])
    bundle = export(model, named)
    for engine in ("onnxruntime", "torch"):
        assert_matches(case, bundle, engine, named, expected)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("if_seq", "'if_1' returns a sequence; return tensors"),
        ("if_opt", "Optional .* may be absent; use a tensor.*Optional node that makes"),
        ("loop13_seq", "input 'seq_empty' is not a tensor; edgerun takes tensors"),
        ("loop16_seq_none", "input 'opt_seq' is not a tensor; edgerun takes tensors"),
    ],
)
def test_if_and_loop_cases_on_sequences_are_refused(name, message, onnx_cases, export):
    (case,) = (case for case in onnx_cases if case.name == f"test_{name}")
    with pytest.raises(edgerun.ExportError, match=message):
        export(case.model, {case.model.graph.input[0].name: case.data_sets[0][0][0]})


def test_a_stack_of_another_length_than_declared_fails_the_frame(onnx_cases, export):
    (case,) = (case for case in onnx_cases if case.name == "test_loop11")
    model, named, _ = unpacked(case)
    with edgerun.load(export(model, named)) as runtime, pytest.raises(edgerun.CheckError, match="the 5 trips"):
        runtime.run(named | {"trip_count": 4})
