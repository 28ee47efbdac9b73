"""What routes cost, from per-stage times: the route a frame took, the worst that a budget allows, the guard's reserves.

No analysis can tell what a model does with its budget, so that is learned from the routes seen. A decision that came
out smaller at one budget than at another is taken to be limited by the budget. Any other may go its costliest way.
"""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from edgerun.plan import MAX_LOOP_TRIPS, If, Plan, Run, Step, While, walk
from edgerun.route import RouteTable

Words = Sequence[int]
_OPTIONAL = "optional"


@dataclass(frozen=True)
class BudgetCost:
    worst_ms: float
    mandatory_ms: float  # with every optional gate closed
    needs_ms: tuple[float, ...]  # for each guarded gate: its own body and the worst mandatory work after it


class CostModel:
    def __init__(self, plan: Plan, table: RouteTable, stage_ms: Mapping[str, float]) -> None:
        self._steps, self._table, self._stage_ms = plan.frame_steps, table, stage_ms
        self._controls = [step for step in walk(plan.steps) if isinstance(step, If | While)]
        self._always_ms = self._own_ms(self._steps)
        self._body_ms = [self._own_ms(step.body) for step in self._controls]

    def route_ms(self, words: Words) -> float:
        return self._always_ms + sum(map(float.__mul__, self._body_ms, words))

    def budget_costs(self, routes_seen: Sequence[Sequence[Words]]) -> list[BudgetCost]:
        """`routes_seen` has, for each budget, the words of the frames run at it."""
        most: list[dict[object, float]] = [defaultdict(float) for _ in routes_seen]
        for seen, routes in zip(most, routes_seen, strict=True):
            for words in routes:
                for decision, amount in self._amounts(words):
                    seen[decision] = max(seen[decision], amount)
        amounts = defaultdict(set)
        for seen in most:
            for decision, amount in seen.items():
                amounts[decision].add(amount)
        unbounded = {
            id(step) for step in self._controls if isinstance(step, While) and step.max_trips == MAX_LOOP_TRIPS
        }
        limited = {decision for decision in amounts if len(amounts[decision]) > 1} | unbounded
        return [self._cost({key: amount for key, amount in seen.items() if key in limited}) for seen in most]

    def _own_ms(self, steps: Sequence[Step]) -> float:
        return float(sum(self._stage_ms[step.name] for step in steps if isinstance(step, Run)))

    def _amounts(self, words: Words) -> Iterator[tuple[object, float]]:
        """How far each decision that a frame reached went: gates opened, a loop's trips, the cost of a switch's arm."""
        count = self._table.count_word
        yield _OPTIONAL, sum(words[count(gate)] for gate in self._table.guarded)
        for block in [self._steps, *(step.body for step in self._controls if words[count(step)])]:
            gates = [step for step in block if isinstance(step, If) and step.kind == "gate" and not step.optional]
            if len(gates) > 1 or block is self._steps:
                yield id(block), sum(words[count(gate)] > 0 for gate in gates)
        for step in self._controls:
            if isinstance(step, While):
                yield id(step), words[count(step)]
            elif step.kind == "arm" and words[count(step)]:
                yield ("switch", step.name), self._worst_ms(step.body, {})

    def _cost(self, limits: Mapping[object, float]) -> BudgetCost:
        needs_ms: dict[int, float] = {}
        optional_ms: list[float] = []

        def visit(block: Sequence[Step], after_ms: float) -> None:
            # From the end, so that the stages after a gate are a running sum and not a pass over the block.
            stages_ms, decisions = 0.0, deque[Step]()
            for step in reversed(block):
                if isinstance(step, If) and any(isinstance(inner, If) and inner.guarded for inner in walk([step])):
                    # The other arms of a switch, and the other side of a gate, do not follow this one.
                    rest = [other for other in decisions if not _excludes(step, other)]
                    rest_ms = after_ms + stages_ms + self._worst_ms(rest, limits, block)
                    if step.guarded:
                        needs_ms[id(step)] = self._worst_ms(step.body, limits) + rest_ms
                        optional_ms.append(self._worst_ms(step.body, limits))
                    visit(step.body, rest_ms)
                stages_ms += self._own_ms([step])
                if isinstance(step, While) or (isinstance(step, If) and not step.guarded):
                    decisions.appendleft(step)

        visit(self._steps, 0.0)
        mandatory_ms = self._worst_ms(self._steps, limits)
        opened = sorted(optional_ms, reverse=True)[: int(limits.get(_OPTIONAL, len(optional_ms)))]
        return BudgetCost(
            mandatory_ms + sum(opened), mandatory_ms, tuple(needs_ms[id(gate)] for gate in self._table.guarded)
        )

    def _worst_ms(self, steps: Sequence[Step], limits: Mapping[object, float], block: object = None) -> float:
        """With every optional gate closed. `block` is the one that `steps` are the end of."""
        total_ms = self._own_ms(steps)
        gates_ms: list[float] = []
        arms_ms: list[list[float]] = []
        last_label = None
        for step in steps:
            if isinstance(step, While):
                total_ms += limits.get(id(step), step.max_trips) * self._worst_ms(step.body, limits)
            elif not isinstance(step, If) or step.guarded:
                continue
            elif step.kind == "arm":
                if last_label is None or last_label[0] != step.name or step.label <= last_label[1]:
                    arms_ms.append([0.0])
                last_label = step.name, step.label
                if self._worst_ms(step.body, {}) <= limits.get(("switch", step.name), float("inf")):
                    arms_ms[-1].append(self._worst_ms(step.body, limits))
            elif step.kind == "gate":
                gates_ms.append(self._worst_ms(step.body, limits))
            else:
                total_ms += self._worst_ms(step.body, limits)
        opened = sorted(gates_ms, reverse=True)[: int(limits.get(id(block or steps), len(gates_ms)))]
        return total_ms + sum(opened) + sum(map(max, arms_ms))


def _excludes(step: If, other: Step) -> bool:
    return isinstance(other, If) and other.name == step.name and other.kind != "gate"
