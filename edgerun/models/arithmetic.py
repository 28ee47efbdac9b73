"""The arithmetic that a frame took."""

from collections.abc import Mapping, Sequence

from edgerun.plan import If, Plan, Run, Step, While


def route_gflops(plan: Plan, route: Mapping[str, int]) -> float:
    """Two operations a multiply-add, over the stages that `route` ran. A switch in a loop counts as its last arm."""

    def runs(step: If | While, reached: int) -> int:
        if isinstance(step, While):
            return route.get(step.name, 0)
        if step.kind == "arm":
            return reached * (route.get(step.name) == step.label)
        opened = min(route.get(step.name, 0), reached)
        return opened if step.kind == "gate" else reached - opened

    def multiply_adds(steps: Sequence[Step], times: int) -> int:
        here = times * sum(plan.stages[step.stage].multiply_adds for step in steps if isinstance(step, Run))
        controls = [step for step in steps if times and isinstance(step, If | While)]
        return here + sum(multiply_adds(step.body, runs(step, times)) for step in controls)

    return 2e-9 * multiply_adds(plan.frame_steps, 1)
