import pytest
import torch

import edgerun
from edgerun.nn import check, gated, pruned, repeat, switch, top_mask


def never(*arguments):
    raise AssertionError("a skipped branch ran")


def test_eager_mode_really_skips():
    x = torch.ones(2)
    assert gated(torch.tensor(False), never, x, name="g") is x
    assert gated(False, never, x, x, name="g") == (x, x)
    assert gated(torch.tensor([False]), never, name="g", otherwise=x) is x
    assert switch(torch.tensor(1), [never, torch.neg, never], x, name="s").tolist() == [-1, -1]


def test_a_soft_gate_mixes_and_passes_gradients():
    weight = torch.tensor([0.25, 1.0], requires_grad=True)
    x = torch.ones(2, 3)
    mixed = gated(weight, lambda h: h.mul_(5), x, name="g")
    assert mixed[:, 0].tolist() == [2, 5] and x.eq(1).all()
    mixed.sum().backward()
    assert weight.grad.tolist() == [12, 12]
    assert gated(torch.tensor([True, False]), torch.neg, x, name="g")[:, 0].tolist() == [-1, 1]


def test_a_soft_switch_and_soft_pruning_pass_gradients():
    weights = torch.tensor([0.75, 0.25], requires_grad=True)
    assert switch(weights, [torch.neg, torch.square], torch.tensor([4.0]), name="s").item() == 1
    keep = torch.tensor([1.0, 0.5], requires_grad=True)
    result = pruned(lambda kept, valid: kept.sum(0), torch.tensor([[2.0], [4.0]]), keep, buckets=[1], name="p")
    result.backward()
    assert result.item() == 4 and keep.grad.tolist() == [2, 4]


def test_pruning_pads_to_the_smallest_bucket_that_fits():
    tokens, keep = torch.arange(1.0, 9.0), torch.tensor([0, 1, 0, 0, 1, 0, 0, 1]).bool()
    kept, valid = pruned(lambda *pair: pair, tokens, keep, buckets=[2, 4], name="p")
    assert kept.tolist() == [2, 5, 8, 0] and valid.tolist() == [True, True, True, False]
    assert pruned(lambda kept, _: -kept, tokens, keep, buckets=[4], name="p", scatter=True).tolist() == [
        1,
        -2,
        3,
        4,
        -5,
        6,
        7,
        -8,
    ]
    wider = pruned(lambda kept, _: kept[:, None], tokens, keep, buckets=[4], name="p", scatter=True)
    assert wider[:, 0].tolist() == [0, 2, 0, 0, 5, 0, 0, 8]


def test_repeat_runs_at_least_once_and_at_most_max_steps():
    assert repeat(lambda n: (n + 1, False), 0, max_steps=5, name="r") == 1
    assert repeat(lambda n: (n + 1, True), 0, max_steps=5, name="r") == 5


@pytest.mark.parametrize(("k", "expected"), [(0, "00000"), (1, "01000"), (2, "01010"), (4, "11011"), (9, "11111")])
def test_top_mask_gives_a_tie_to_the_lower_index_and_ranks_nan_last(k, expected):
    mask = top_mask(torch.tensor([1.0, 3.0, torch.nan, 3.0, 0.0]), torch.tensor(k))
    assert "".join(str(int(entry)) for entry in mask) == expected


def test_failures_are_edgerun_errors():
    with pytest.raises(edgerun.CheckError, match="too fast"):
        check(torch.tensor([True, False]), "too fast")
    with pytest.raises(edgerun.CheckError, match=r"switch 's' is outside 0\.\.1"):
        switch(-1, [never, never], name="s")
    with pytest.raises(edgerun.InputError, match=r"tokens \(N, ...\)"):
        pruned(never, torch.ones(3), torch.ones(4, dtype=torch.bool), buckets=[2], name="p")
