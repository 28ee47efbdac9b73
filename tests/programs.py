"""Seeded random programs that nest every kind of decision, as PyTorch modules and as ONNX models."""

import itertools
import random

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper

from edgerun.nn import gated, pruned, repeat, switch

ROWS, WIDTH, CHOICES = 6, 8, 8


def random_frames(seed, count):
    """Inputs decide every route, so that rounding cannot. The first two frames open and close every gate."""
    rng = np.random.default_rng(seed)
    for frame in range(count):
        yield {
            "x": rng.standard_normal((ROWS, WIDTH)).astype(np.float32),
            "flags": rng.random(CHOICES) < ([1, 0][frame] if frame < 2 else 0.6),
            "numbers": rng.integers(0, 3, CHOICES),
            "keep": rng.random(ROWS) < rng.random(),
        }


class RandomModule(torch.nn.Module):
    """Three registers pass through a random tree of layers, gates, switches, loops and prunings."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.seed = seed

    def forward(self, x, flags, numbers, keep):
        registers = self.block(str(self.seed), 3, (x, x.cos(), x * 0.5), (flags, numbers, keep))
        return dict(zip("abc", registers, strict=True))

    def block(self, name, depth, registers, controls):
        # Seeded by its own name, so that skipping one block does not change the next.
        for position in range(3 if depth == 3 else random.Random(name).randint(1, 2)):
            registers = self.statement(f"{name}.{position}", depth, list(registers), controls)
        return tuple(registers)

    def statement(self, name, depth, registers, controls):
        rng, (flags, numbers, keep) = random.Random(name), controls
        target, other = rng.sample(range(3), 2)
        layer, slot = rng.choice(self.layers), rng.randrange(CHOICES)

        def inner(suffix):
            return lambda *values: self.block(name + suffix, depth - 1, values, controls)

        kinds = ["layer", "swap", "residual", "stand-in", "prune"]
        kind = rng.choice(kinds if depth == 0 else ["gate", "switch", "loop", *kinds[: 0 if depth == 3 else 3]])
        if kind == "layer":
            registers[target] = torch.tanh(layer(registers[other]) + registers[target])
        elif kind == "swap":
            registers[target], registers[other] = registers[other], registers[target]
        elif kind == "residual":
            registers[target] = gated(flags[slot], lambda h: h + layer(h).sin(), registers[target], name=name)
        elif kind == "stand-in":
            registers[target] = gated(
                flags[slot], lambda: layer(registers[other]), name=name, otherwise=registers[target].flip(0)
            )
        elif kind == "prune":
            mix = lambda kept, valid: layer(kept) + (kept * valid[:, None]).sum(0) / ROWS  # noqa: E731
            registers[target] = pruned(mix, registers[other], keep, buckets=[2, 4], name=name, scatter=True)
        elif kind == "gate":
            return gated(flags[slot], inner("g"), *registers, name=name)
        elif kind == "switch":
            return switch(numbers[slot] % 2, [inner("a"), inner("b")], *registers, name=name)
        else:

            def step(carry):
                trip, *values = carry
                return (trip + 1, *inner("l")(*values)), trip < numbers[slot] + 1

            return repeat(step, (torch.tensor(0), *registers), max_steps=3, name=name)[1:]
        return registers


def random_onnx_model(seed):
    """Any value in scope may be read, returned by either side of an If, or carried. That is hard on aliasing."""
    rng, counter = random.Random(seed), itertools.count()

    def matrix(name):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, (ROWS, WIDTH))

    def block(scope, depth, result_count):
        nodes, scope = [], list(scope)

        def emit(op, *inputs, count=1, **attributes):
            outputs = [f"v{next(counter)}" for _ in range(count)]
            nodes.append(helper.make_node(op, inputs, outputs, **attributes))
            return outputs

        def constant(value):
            return emit("Constant", value=onnx.numpy_helper.from_array(np.asarray(value)))[0]

        def control(name):
            return emit("Gather", name, constant(rng.randrange(CHOICES)))[0]

        def pick():
            return rng.choice(scope[-4:] if rng.random() < 0.7 else scope)

        for _ in range(rng.randint(4, 7) if depth == 2 else rng.randint(0, 3)):
            kind, count = (
                rng.choice(["math", "math", "constant", "sum"] + ["if", "if", "loop"] * depth),
                rng.randint(1, 3),
            )
            if kind == "math":
                weight = constant(
                    np.random.default_rng(rng.randrange(3)).standard_normal((WIDTH, WIDTH), np.float32) / 4
                )
                scope += emit("Tanh", *emit("Add", *emit("MatMul", pick(), weight), pick()))
            elif kind == "constant":
                scope.append(constant(np.full((ROWS, WIDTH), rng.random() + 0.1, np.float32)))
            elif kind == "sum":
                scope += emit("Sin", *emit("CumSum", pick(), constant(rng.randrange(2)), reverse=rng.randrange(2)))
            elif kind == "if":
                sides = {
                    side: helper.make_graph(*graph_of(scope, depth - 1, count))
                    for side in ("then_branch", "else_branch")
                }
                scope += emit("If", control("flags"), count=count, **sides)
            else:
                trip, go, go_on, *carries = (f"v{next(counter)}" for _ in range(count + 3))
                body, name, _, results = graph_of(scope + carries, depth - 1, count)
                body.append(helper.make_node("Less", [trip, control("numbers")], [go_on]))
                scalars = [helper.make_tensor_value_info(*pair, ()) for pair in ((trip, 7), (go, 9), (go_on, 9))]
                graph = helper.make_graph(body, name, [*scalars[:2], *map(matrix, carries)], scalars[2:] + results)
                limit = rng.choice([constant(2), control("numbers")])
                scope += emit("Loop", limit, control("flags"), *(pick() for _ in carries), count=count, body=graph)
        results = [emit("Identity", pick())[0] for _ in range(result_count)]
        return nodes, results

    def graph_of(scope, depth, result_count):
        nodes, results = block(scope, depth, result_count)
        return nodes, "graph", [], [*map(matrix, results)]

    nodes, name, _, outputs = graph_of(["x"], 2, 4)
    controls = [
        ("flags", TensorProto.BOOL, [CHOICES]),
        ("numbers", TensorProto.INT64, [CHOICES]),
        ("keep", TensorProto.BOOL, [ROWS]),
    ]
    inputs = [matrix("x"), *(helper.make_tensor_value_info(*control) for control in controls)]
    graph = helper.make_graph(nodes, name, inputs, outputs)
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)])
