"""TensorRT's engines inside conditional bodies, for which no public precedent is known."""

import pytest
from helpers import assert_same, stock_onnx_runtime
from models_in_onnx import GATED_INPUTS, gated_model
from programs import random_frames, random_onnx_model

import edgerun
from edgerun.backends import engine_class

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dispatch", ["host", "graph"])
@pytest.mark.parametrize("engine", ["tensorrt", "tensorrt-rtx"])
def test_engines_inside_if_and_while(engine, dispatch, export, record_property):
    try:
        record_property("library", engine_class(engine).probe("cuda"))
    except edgerun.EngineError as error:
        pytest.skip(str(error))
    cases = [
        (
            gated_model(),
            [GATED_INPUTS | {"on": GATED_INPUTS["on"] ^ flip} for flip in (False, True, False)],
            "fp16",
            1e-2,
        )
    ]
    cases += [(random_onnx_model(seed), list(random_frames(seed, 12)), "fp32", 1e-4) for seed in range(3)]
    for model, frames, precision, tolerance in cases:
        oracle = stock_onnx_runtime(model.SerializeToString())
        with edgerun.load(export(model, frames[0]), engine=engine, dispatch=dispatch, precision=precision) as runtime:
            for inputs in frames:
                assert_same(runtime.run(inputs).outputs, oracle(inputs), tolerance)
