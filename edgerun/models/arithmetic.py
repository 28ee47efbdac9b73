"""The arithmetic that a frame took."""

from collections.abc import Mapping, Sequence

from edgerun.plan import If, Plan, Run, Step


def route_gflops(plan: Plan, route: Mapping[str, int]) -> float:
    """Two operations a multiply-add, over the stages that `route` ran. For plans without loops."""

    def is_open(step: If) -> bool:
        if step.kind == "arm":
            return route.get(step.name) == step.label
        return bool(route.get(step.name)) == (step.kind == "gate")

    def multiply_adds(steps: Sequence[Step]) -> int:
        here = sum(plan.stages[step.stage].multiply_adds for step in steps if isinstance(step, Run))
        return here + sum(multiply_adds(step.body) for step in steps if isinstance(step, If) and is_open(step))

    return 2e-9 * multiply_adds(plan.steps)
