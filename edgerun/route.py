"""A frame's route, kept as int32 words that either executor fills."""

from collections.abc import Sequence
from itertools import compress

from edgerun.plan import If, Plan, Step, While, reads, walk


class RouteTable:
    """Each If and While has a word that counts its body's runs.

    A second word holds, for a loop, its trips since it was entered; for an optional gate, whether the deadline guard
    closed it; and for the arms of a switch, which share it, the last one's label plus one.
    """

    def __init__(self, plan: Plan) -> None:
        controls = [step for step in walk(plan.steps) if isinstance(step, If | While)]
        # By identity: two steps may be equal and still be apart.
        self._count_words = {id(step): word for word, step in enumerate(controls)}
        self._extra_words: dict[int | str, int] = {}
        for step in controls:
            if isinstance(step, While) or step.kind == "arm" or step.guarded:
                self._extra_words.setdefault(_extra_key(step), len(controls) + len(self._extra_words))
        self.word_count = len(controls) + len(self._extra_words)
        self._counted = {
            word: step.name for word, step in enumerate(controls) if isinstance(step, While) or step.kind == "gate"
        }
        self._nothing_ran = dict.fromkeys(self._counted.values(), 0)
        self._chosen = [(name, word) for name, word in self._extra_words.items() if isinstance(name, str)]
        self.guarded = [step for step in controls if isinstance(step, If) and step.guarded]
        self._guard_positions = {id(gate): position for position, gate in enumerate(self.guarded)}
        self._cut_words = [(gate.name, self.extra_word(gate)) for gate in self.guarded]
        self._readers: dict[str, set[int | None]] = {tensor: set() for tensor in plan.inputs.values()}
        self._find_readers(plan.steps, None)

    def count_word(self, step: If | While) -> int:
        return self._count_words[id(step)]

    def extra_word(self, step: If | While) -> int:
        return self._extra_words[_extra_key(step)]

    def guard_position(self, gate: If) -> int:
        return self._guard_positions[id(gate)]

    def route(self, words: Sequence[int]) -> dict[str, int]:
        """Gate or loop name -> times it ran; switch name -> index; pruning name -> bucket size."""
        route, counted = self._nothing_ran.copy(), self._counted
        for word in compress(range(self.word_count), words):  # most are zero: a gate has a word in each bucket
            if word in counted:
                route[counted[word]] += words[word]
        for name, word in self._chosen:
            if words[word]:
                route[name] = words[word] - 1
        return route

    def cut(self, words: Sequence[int]) -> tuple[str, ...]:
        return tuple([name for name, word in self._cut_words if words[word]])

    def always_reads(self, input_tensor: str) -> bool:
        return None in self._readers[input_tensor]

    def did_read(self, input_tensor: str, words: Sequence[int]) -> bool:
        return any(word is None or words[word] for word in self._readers[input_tensor])

    def _find_readers(self, steps: Sequence[Step], enclosing_word: int | None) -> None:
        for step in steps:
            for tensor in self._readers.keys() & reads(step):
                self._readers[tensor].add(enclosing_word)
            if isinstance(step, If | While):
                self._find_readers(step.body, self.count_word(step))


def _extra_key(step: If | While) -> int | str:
    return step.name if isinstance(step, If) and step.kind == "arm" else id(step)
