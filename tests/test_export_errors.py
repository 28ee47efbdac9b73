import numpy as np
import pytest
import torch
from helpers import as_module, floats

import edgerun
from edgerun.nn import gated, repeat


class Outer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.block = torch.nn.ModuleDict({"culprit": Inner(function)})

    def forward(self, x):
        return self.block["culprit"](x)


class Inner(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.count = function, torch.nn.Buffer(torch.zeros(()))

    def forward(self, x):
        return self.function(x) if self.function else x + self.count.add_(1)


def escapes(x):
    kept = []
    gated(x.sum() > 0, lambda h: kept.append(h.sin()) or h, x, name="g")
    return kept[0]


def changes_a_closure(x):
    return gated(x.sum() > 0, lambda: x.mul_(2) + 1, name="g", otherwise=x.cos()) + x


def optional_in_a_loop(x):
    return repeat(lambda h: (gated(h.sum() > 0, torch.sin, h, name="g", optional=True), True), x, max_steps=2, name="r")


CULPRIT = "in module 'block.culprit'"
CASES = {
    "mask": (lambda x: x[x > 0].sum(), f"NonZero {CULPRIT} has a shape that depends on the data.*pruned"),
    "python if": (lambda x: x if x.sum() > 0 else -x, f"{CULPRIT}.*depends on a tensor's value.*gated"),
    "long sort": (lambda x: x.repeat(1, 1000).sort().values, f"TopK {CULPRIT} ranks 4000 entries.*threshold"),
    "float64": (lambda x: x.double().sin().float(), f"Cast {CULPRIT} works on float64.*use"),
    "random": (lambda x: x + torch.rand_like(x), f"{CULPRIT} draws random numbers.*input"),
    "determinant": (torch.det, f"Det {CULPRIT} is not among the operators.*simpler"),
    "not in onnx": (lambda x: torch.linalg.eigvalsh(x), f"cannot export.*eig.*{CULPRIT}.*simpler"),
    "buffer": (None, "changes the buffer 'block.culprit.count'.*state"),
    "escape": (escapes, "a value made inside 'g'.*is used outside"),
    "closure": (changes_a_closure, "a value made inside 'g'.*is used outside"),
    "mutation": (lambda x: gated(x.sum() > 0, torch.relu_, x, name="g") + x, "'g' changes an argument in place"),
    "shapes": (lambda x: gated(x.sum() > 0, torch.sum, x, name="g"), r"sides of 'g'.*float32\[\] and float32\[4, 4\]"),
    "types": (lambda x: gated(x.sum() > 0, torch.Tensor.int, x, name="g"), "sides of 'g'.*int32.* and float32"),
    "soft gate": (lambda x: gated(x.sum(), torch.sin, x, name="g"), "gate 'g' needs one bool"),
    "growing carry": (lambda x: repeat(lambda h: (h.repeat(2, 1), True), x, max_steps=2, name="r"), "carry of 'r'"),
    "optional": (optional_in_a_loop, "gate 'g' is optional inside loop 'r'"),
    "own fault": (lambda x: x @ x[:3], f"tracing failed {CULPRIT}"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_refusal_names_the_cause_and_writes_nothing(case, tmp_path, capfd):
    function, message = CASES[case]
    with pytest.raises(edgerun.ExportError, match=message):
        edgerun.export(Outer(function), tmp_path / "m.edgerun", {"x": floats(4, 4)})
    assert not list(tmp_path.iterdir())
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({"y": floats(2)}, {}, "do not fit the model's forward"),
        ({"x": np.zeros(2)}, {}, "float64.*convert it to float32"),
        ([{"x": floats(2)}, {"x": floats(3)}], {}, "examples must agree"),
        (floats(2), {}, "must map names"),
        ({"x": floats(2)}, {"budgets": [1, 1]}, "distinct"),
        ({"x": floats(2)}, {"budgets": [1, 2]}, "'budget'"),
        ({"x": floats(2)}, {"state": {"x": "y"}}, "the outputs are output"),
        ({"x": floats(2)}, {"state": {"x": "output"}}, r"float32\[2\], but its output 'output' is float32\[\]"),
        ({"x": floats(2)}, {"capacities": {"x": 1}}, "capacity of 1"),
    ],
)
def test_bad_arguments(inputs, options, message, tmp_path):
    with pytest.raises(edgerun.EdgerunError, match=message):
        edgerun.export(as_module(lambda x: x.sum()), tmp_path / "m.edgerun", inputs, **options)
    assert not list(tmp_path.iterdir())


def test_export_runs_in_evaluation_mode_and_leaves_the_model_as_it_was(export):
    model = torch.nn.Sequential(
        torch.nn.Conv1d(2, 2, 1), torch.nn.BatchNorm1d(2), torch.nn.Dropout(), torch.nn.BatchNorm1d(2)
    )
    model(torch.randn(8, 2, 3) * 3 + 1)
    x = floats(1, 2, 3)
    with edgerun.load(export(model, {"input": x}), precision="fp32") as runtime:
        assert all(module.training for module in model.modules())
        np.testing.assert_allclose(
            runtime.run({"input": x}).outputs["output"], model.eval()(torch.tensor(x)).detach(), atol=1e-5
        )
