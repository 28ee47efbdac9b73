"""A token a word. It needs no torch, so a device can read the model's explanation."""

from collections.abc import Iterable

from edgerun.errors import InputError

END = 0
FIRST_DIGIT = 1
DRIVER_WORDS = (
    *("cruise", "slow", "stop", "for", "on", "clear", "road", "left", "right", "turn", "ahead"),
    *("car", "truck", "bicycle", "pedestrian"),
)


class Vocabulary:
    def __init__(self, words: Iterable[str]) -> None:
        self._words = list(dict.fromkeys(["<end>", *"0123456789", *words]))
        self._tokens = {word: token for token, word in enumerate(self._words)}

    def __len__(self) -> int:
        return len(self._words)

    def encode(self, text: str) -> list[int]:
        if unknown := [word for word in text.split() if word not in self._tokens]:
            raise InputError(f"the word {unknown[0]!r} is not in the vocabulary; list it under `words` in --config")
        return [self._tokens[word] for word in text.split()]

    def decode(self, tokens: Iterable[int]) -> str:
        """The words before the end token or the padding. A token that has no word is shown as its number."""
        words = []
        for token in tokens:
            if token <= END:
                break
            words.append(self._words[token] if token < len(self._words) else f"<{token}>")
        return " ".join(words)
