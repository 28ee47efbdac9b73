"""Small ONNX models, which export much faster than modules."""

import numpy as np
import onnx
from helpers import floats


def parse(text, opset=20, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]>\n{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


GATED_INPUTS = {"x": floats(300, 300), "on": np.array(True)}


def gated_model(second_seed=2):
    """A stem, then a gated layer; large enough for FP16."""
    return parse(
        """m (float[300, 300] x, bool on) => (float[300, 300] y) {
            ["/stem/MatMul"] h = MatMul (x, first)
            ["gate"] y = If (on) <
                then_branch = a () => (float[300, 300] t) { ["/layer/MatMul"] t = MatMul (h, second) },
                else_branch = b () => (float[300, 300] e) { e = Identity (h) }>
        }""",
        first=floats(300, 300, seed=1) / 20,
        second=floats(300, 300, seed=second_seed) / 20,
    )
