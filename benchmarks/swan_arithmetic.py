"""The most arithmetic that each level of a SWAN bundle can take: python benchmarks/swan_arithmetic.py BUNDLE"""

import sys

from edgerun.bundle import open_bundle
from edgerun.models.arithmetic import route_gflops
from edgerun.models.swan.budgets import LEVELS, Level
from edgerun.models.swan.layer_names import LAYER_NAMES
from edgerun.plan import If, Plan, walk


def worst_gflops(plan: Plan, level: Level) -> float:
    """With the dearest layers and sensors, the largest pillar bucket, and as many tokens as the level allows."""
    controls = [step for step in walk(plan.steps) if isinstance(step, If)]
    pillars, tokens = ([step.label for step in controls if step.name == name] for name in ("pillars", "tokens"))
    bucket = min(size for size in tokens if size >= max(tokens) * level.token_eighths / 8)
    no_layers = {step.name: int(step.name not in LAYER_NAMES) for step in controls}
    no_layers |= {"pillars": max(pillars), "tokens": bucket}

    def with_dearest_layers(route: dict[str, int]) -> float:
        base = route_gflops(plan, route)
        extras = sorted(route_gflops(plan, route | {name: 1}) - base for name in LAYER_NAMES)
        return base + sum(extras[-level.layers :])

    closings = [{}] if level.sensors == 2 else [{"lidar": 0}, {"camera": 0}]
    return max(with_dearest_layers(no_layers | closed) for closed in closings)


if __name__ == "__main__":
    plan = open_bundle(sys.argv[1]).plan
    for budget, level in LEVELS.items():
        gflops = worst_gflops(plan, level)
        print(f"budget {budget:2}: {gflops:.4g} GFLOPs, {gflops / worst_gflops(plan, LEVELS[16]):.0%} of budget 16")
