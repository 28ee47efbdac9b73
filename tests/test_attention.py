import numpy as np
import pytest
import torch
from helpers import assert_same, eager, floats
from torch.nn.functional import scaled_dot_product_attention as attend

import edgerun
from edgerun.backends import torch_attention

VISIBLE = np.random.default_rng(0).random((80, 80)) < 0.5
VISIBLE[3] = False
INPUTS = {"x": floats(2, 4, 80, 128) / 2, "visible": VISIBLE}
FORMS = {
    "plain": lambda x, visible: attend(x, x.flip(-2), x + 1, scale=0.3),
    "bool mask": lambda x, visible: attend(x, x.flip(-2), x + 1, visible),
    "float mask": lambda x, visible: attend(x, x.flip(-2), x + 1, torch.where(visible, 0.5, -torch.inf)),
    "causal and grouped": lambda x, visible: attend(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
    "grouped and masked": lambda x, visible: attend(x, x[:, :2], x[:, 2:], visible, enable_gqa=True),
    "grouped with a mask a head": lambda x, visible: attend(
        x, x[:, :2], x[:, 2:], torch.stack([visible, ~visible] * 2), enable_gqa=True
    ),
    "three axes": lambda x, visible: attend(*[x.flatten(0, 1)] * 3, visible[:1]),
    "five axes": lambda x, visible: attend(*[x.unflatten(1, (2, 2))] * 3, torch.stack([visible, ~visible])[:, None]),
}


@pytest.mark.parametrize("form", FORMS)
def test_attention_is_exact_fused_and_in_fp16(form, export, monkeypatch):
    """A row with no visible key gives zeros, as it does in PyTorch."""
    bundle, expected, fused_types = export(FORMS[form], INPUTS), eager(FORMS[form], INPUTS), []

    def watched(query, *rest, **options):
        fused_types.append(query.dtype)
        return attend(query, *rest, **options)

    monkeypatch.setattr(torch_attention.functional, "scaled_dot_product_attention", watched)
    for engine, precision, tolerance in (
        ("onnxruntime", "fp32", 1e-4),
        ("torch", "fp32", 1e-4),
        ("torch", "fp16", 1e-2),
    ):
        with edgerun.load(bundle, engine=engine, precision=precision, device="cpu") as runtime:
            assert_same(runtime.run(INPUTS).outputs, expected, tolerance)
    assert set(fused_types) == {torch.float32, torch.float16}
    assert edgerun.build(bundle, engine="tensorrt-rtx", device="cpu").built


def test_pytorchs_own_transformer_layer(export):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    inputs = {"src": floats(1, 5, 16), "src_key_padding_mask": np.array([[False, False, True, False, True]])}
    with edgerun.load(export(layer, inputs), device="cpu") as runtime:
        assert_same(runtime.run(inputs).outputs, eager(layer, inputs))
