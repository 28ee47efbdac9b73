"""How many kernels stand between the stages of the recorded graph. `test_random_programs` checks the results."""

from collections import Counter

import numpy as np
import torch
from helpers import assert_same, eager, floats, poison_temporaries

import edgerun
from edgerun.nn import gated, repeat, switch


def own_kernels(graph):
    return Counter(node.label for node in graph.nodes if node.label)


def check_routes(bundle, model, frames, **options):
    with edgerun.load(bundle, precision="fp32", **options) as runtime:
        for inputs in frames:
            poison_temporaries(runtime)
            frame = runtime.run(inputs)
            assert_same(frame.outputs, eager(model, inputs))
    return frame


def test_one_kernel_sets_all_the_gates_of_a_controller(export, simulated_gpu):
    def model(x, order):
        on = x[:, 0] > 0
        for index in range(12):
            # Each gate guards an index of its own, and so has a status.
            x = gated(on[index], lambda x, i=index: x.index_select(0, order[i]).sin(), x, name=f"g{index}")
        return x

    frames = [{"x": floats(12, 4, seed=seed), "order": np.arange(144).reshape(12, 12) % 11} for seed in range(4)]
    check_routes(export(model, frames[0]), model, frames)
    assert own_kernels(simulated_gpu.executables[0]).total() <= 3


def test_a_gate_that_follows_from_the_last_one_is_set_after_it(export, simulated_gpu):
    def model(x):
        for index in range(3):
            x = gated(x.sum() > 0, lambda x: x - 1, x, name=f"g{index}")
        return x

    frames = [{"x": np.full(4, value, "f")} for value in (-1, 0.5, 1.5, 9)]
    check_routes(export(model, frames[0]), model, frames)
    assert own_kernels(simulated_gpu.executables[0])["copy_and_set_ifs"] == 3


def test_a_loop_that_swaps_its_carries_and_switches_twice_under_one_name(export, simulated_gpu):
    def model(x, y, arm):
        def step(carry):
            first, second, trip = carry
            for choice in (arm, 2 - arm):
                first = switch(choice, [torch.sin, torch.cos, torch.neg], first, name="arm")
            return (second, first, trip + 1), trip < 2

        first, second, _ = repeat(step, (x, y, torch.zeros_like(arm)), max_steps=5, name="loop")
        return first - 2 * second

    frames = [{"x": floats(4), "y": floats(4, seed=1), "arm": np.array(arm)} for arm in range(3)]
    assert check_routes(export(model, frames[0]), model, frames).route == {"loop": 3, "arm": 0}
