"""The torch engine. `test_onnx_cases.py` checks each of its operators."""

import numpy as np
import torch
from helpers import assert_same, eager, floats

import edgerun
from edgerun.backends.torch_engine import TorchEngine
from edgerun.backends.torch_operators import OPERATORS
from edgerun.compiler.support import OPERATOR_TYPES
from edgerun.nn import gated


def test_the_engine_has_every_operator_that_export_accepts():
    assert OPERATORS.keys() == OPERATOR_TYPES.keys()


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
