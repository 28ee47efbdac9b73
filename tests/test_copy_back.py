"""A large carried value is written where it lives, with no copy after the layer."""

import numpy as np
import pytest
import torch
from helpers import assert_same, eager, floats, poison_temporaries, steps_of
from torch import nn

import edgerun
from edgerun.bundle import open_bundle
from edgerun.compiler.copy_back import SMALLEST_SPARED_BYTES
from edgerun.nn import gated, repeat
from edgerun.plan import Copy, If, Run

WIDTH = 16
TOKENS = (512, 16, WIDTH)
assert 4 * np.prod(TOKENS) == SMALLEST_SPARED_BYTES


class Stack(nn.Module):
    def __init__(self, make_layer):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(make_layer() for _ in range(3))
        self.eval()

    def forward(self, x, on):
        h = x * 2
        for index, layer in enumerate(self.layers):
            h = gated(on[index], layer, h, name=f"layer{index}")
        return h


class Transformer(nn.Module):
    def __init__(self, norm_first):
        super().__init__()
        self.norm_first = norm_first
        self.heads, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))
        self.norm = nn.LayerNorm(WIDTH)

    def attend(self, h):
        return self.mix(nn.functional.scaled_dot_product_attention(*self.heads(h[:, None]).chunk(3, -1))[:, 0])

    def forward(self, h):
        for part in (self.attend, self.feed_forward):
            h = h + part(self.norm(h)) if self.norm_first else self.norm(h + part(h))
        return h


class ReadsToTheEnd(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, h):
        return self.second(self.first(h).relu()) + h.flip(0)


def large_copies(bundle):
    tensors = open_bundle(bundle).plan.tensors
    return [copy for copy in steps_of(bundle, Copy) if tensors[copy.source].size_bytes() > 1024]


def stages_in_gates(bundle):
    return [sum(isinstance(step, Run) for step in gate.body) for gate in steps_of(bundle, If)]


def assert_equals_eager(model, bundle, x, tolerance=1e-4, **options):
    with edgerun.load(bundle, **options) as runtime:
        for on in ([True, True, True], [False, True, False], [False, False, False]):
            poison_temporaries(runtime)
            inputs = {"x": x, "on": np.array(on)}
            assert_same(runtime.run(inputs).outputs, eager(model, inputs), tolerance)


@pytest.mark.parametrize("norm_first", [True, False])
def test_a_gated_transformer_layer_copies_nothing(norm_first, export, simulated_gpu):
    model, x = Stack(lambda: Transformer(norm_first)), floats(*TOKENS)
    bundle = export(model, {"x": x, "on": np.ones(3, bool)})
    assert not large_copies(bundle)
    assert stages_in_gates(bundle) == [2, 2, 2]
    opened = open_bundle(bundle)
    for gate in steps_of(bundle, If):
        tail = opened.plan.stages[gate.body[1].stage]
        assert tail.multiply_adds == 8 * WIDTH * x.size, "the cut is before the feed-forward, and not inside it"
    assert_equals_eager(model, bundle, x, device="cpu")
    assert_equals_eager(model, bundle, x, device="cpu", engine="torch")
    assert_equals_eager(model, bundle, x, 1e-2, dispatch="graph", precision="fp16")


@pytest.mark.parametrize(
    ("make_layer", "shape"), [(ReadsToTheEnd, TOKENS), (lambda: Transformer(True), (4, 16, WIDTH))]
)
def test_a_layer_stays_whole_if_it_reads_its_input_to_the_end_or_is_small(make_layer, shape, export):
    model, x = Stack(make_layer), floats(*shape)
    bundle = export(model, {"x": x, "on": np.ones(3, bool)})
    assert stages_in_gates(bundle) == [1, 1, 1]
    assert len(large_copies(bundle)) == 3
    assert_equals_eager(model, bundle, x, device="cpu")


def test_a_value_that_is_needed_after_the_gate_survives(export):
    layer = Transformer(True).requires_grad_(False)

    def model(x, on):
        h = x * 2
        return gated(on[0], layer, h, name="layer") - h

    bundle = export(model, {"x": floats(*TOKENS), "on": np.ones(3, bool)})
    assert stages_in_gates(bundle) == [1]
    assert_equals_eager(model, bundle, floats(*TOKENS), device="cpu")


def test_a_loop_copies_no_large_carry(export):
    layer = Transformer(False).requires_grad_(False)

    def model(x, on):
        def step(carry):
            h, trips = carry
            return (layer(h), trips + 1), trips < on.sum()

        return repeat(step, (x * 2, torch.zeros((), dtype=torch.int64)), max_steps=5, name="loop")[0]

    bundle = export(model, {"x": floats(*TOKENS), "on": np.ones(3, bool)})
    assert not large_copies(bundle)
    assert_equals_eager(model, bundle, floats(*TOKENS), device="cpu")
