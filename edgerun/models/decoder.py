"""A `transformers` causal language model with a gate on each layer, and greedy generation as one loop."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from edgerun.errors import InputError
from edgerun.nn import check, gated, repeat

NO_TOKEN = -1  # fills the rest of a sentence that ended early
MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")  # others scale or cap values outside their layers
_ATTENTION = "edgerun_cached"

Cache = tuple[Tensor, Tensor]  # one layer's keys and values, each (1, key heads, capacity, head width)


class Span(NamedTuple):
    """The places in the sequence of the tokens that a pass takes."""

    rotary: tuple[Tensor, Tensor]
    positions: Tensor
    visible: Tensor | None  # (tokens, capacity); None at the sequence's start, where they see only each other


class _Visit:
    """One layer's cache on its way through that layer's attention."""

    def __init__(self, cache: Cache, span: Span) -> None:
        self.cache, self.span = cache, span


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, visit: _Visit | None = None, **options: Any
) -> Any:
    if visit is None:
        return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)
    span = visit.span
    if span.visible is None:
        spare = (0, 0, 0, visit.cache[0].shape[2] - key.shape[2])
        visit.cache = functional.pad(key, spare), functional.pad(value, spare)
    else:
        keys, values = visit.cache
        key, value = visit.cache = keys.index_copy(2, span.positions, key), values.index_copy(2, span.positions, value)
    mixed = functional.scaled_dot_product_attention(
        query, key, value, span.visible, is_causal=span.visible is None, scale=options["scaling"], enable_gqa=True
    )
    return mixed.transpose(1, 2), None


AttentionInterface.register(_ATTENTION, _attend)
AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])


class Decoder:
    """Runs the layers of `network`, such as a Llama or a Qwen2, over a cache of `capacity` tokens.

    It holds no weights of its own, and `network` works as before. Hidden states are (1, tokens, width).
    """

    def __init__(self, network: Any, capacity: int) -> None:
        config = network.config
        if config.model_type not in MODEL_TYPES or getattr(config, "sliding_window", None):
            kinds = ", ".join(MODEL_TYPES)
            raise InputError(f"the model is a {config.model_type}; it must be one of {kinds}, with no sliding window")
        if capacity > config.max_position_embeddings:
            raise InputError(f"the model has {config.max_position_embeddings} positions, fewer than {capacity}")
        network.set_attn_implementation(_ATTENTION)
        self.network, self.capacity = network, capacity

    def empty_caches(self, like: Tensor) -> list[Cache]:
        config, layers = self.network.config, self.network.model.layers
        zeros = like.new_zeros(1, config.num_key_value_heads, self.capacity, layers[0].self_attn.head_dim)
        return [(zeros, zeros)] * len(layers)

    def span(self, hidden: Tensor, start: Tensor | None = None) -> Span:
        """Where `hidden` stands: at `start`, or at the beginning. The caller keeps it within the capacity."""
        positions, visible = torch.arange(hidden.shape[1], device=hidden.device), None
        if start is not None:
            # Clamped, so that the compiler can prove the cache's indices safe and guards none of them.
            positions = (positions + start).clamp(0, self.capacity - 1)
            visible = torch.arange(self.capacity, device=hidden.device) <= positions[:, None]
        return Span(self.network.model.rotary_emb(hidden, positions[None]), positions, visible)

    def layer(self, index: int, span: Span, hidden: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        visit = _Visit(cache, span)
        return self.network.model.layers[index](hidden, position_embeddings=span.rotary, visit=visit), visit.cache

    def layers(
        self, span: Span, hidden: Tensor, caches: Sequence[Cache], chosen: Tensor, *, name: str, first: int = 0
    ) -> tuple[Tensor, list[Cache]]:
        """The layers from `first` on, each where the bool `chosen` has it. Their gates are `name`.0, `name`.1..."""
        caches = list(caches)
        for index in range(first, len(caches)):
            layer = partial(self.layer, index, span)
            hidden, caches[index] = gated(chosen[index], layer, hidden, caches[index], name=f"{name}.{index}")
        return hidden, caches

    def read_prompt(self, tokens: Tensor, length: Tensor, chosen: Tensor, chunk: int) -> tuple[Tensor, list[Cache]]:
        """The last token's hidden state and the caches, for the first `length` of `tokens`.

        It takes `chunk` tokens a trip, so a short prompt does not pay for the padding of a long one.
        """
        if len(tokens) % chunk or len(tokens) > self.capacity:
            raise InputError(f"the prompt's places must be a multiple of {chunk}, and {self.capacity} at most")
        check(length > 0, "the prompt is empty")

        def step(carry: tuple[Tensor, Tensor, list[Cache]]) -> tuple[tuple[Tensor, Tensor, list[Cache]], Tensor]:
            start, _, caches = carry
            hidden = self.network.model.embed_tokens(tokens[start + torch.arange(chunk, device=tokens.device)][None])
            hidden, caches = self.layers(self.span(hidden, start), hidden, caches, chosen, name="prompt")
            last = hidden.index_select(1, (length - 1 - start).clamp(0, chunk - 1).reshape(1))
            return (start + chunk, last, caches), start + chunk < length

        last = self.network.lm_head.weight.new_zeros(1, 1, self.network.config.hidden_size)
        carry = tokens.new_zeros((), dtype=torch.long), last, self.empty_caches(last)
        _, last, caches = repeat(step, carry, max_steps=len(tokens) // chunk, name="prompt")
        return last, caches

    def generate(
        self,
        last: Tensor,
        length: Tensor,
        caches: Sequence[Cache],
        chosen: Tensor,
        *,
        max_tokens: int,
        stop_tokens: Sequence[int],
        limit: Tensor | None = None,
        name: str = "token",
    ) -> tuple[Tensor, Tensor]:
        """The greedy continuation, (max_tokens,) with its stop token and then NO_TOKEN, and its number of tokens.

        `last` is the hidden state of the prompt's last token, before the final norm, and `length` counts the prompt.
        `limit` ends this frame's sentence sooner than `max_tokens`, though never before its first token.
        """
        check(length + max_tokens - 1 <= self.capacity, f"the prompt leaves no room for {max_tokens} more tokens")
        model, places = self.network.model, torch.arange(max_tokens, device=last.device)
        stops = torch.tensor(list(stop_tokens) or [NO_TOKEN], device=last.device)
        most = max_tokens if limit is None else limit.clamp(max=max_tokens)

        def step(carry: tuple[Tensor, Tensor, Tensor, list[Cache]]) -> tuple[Any, Tensor]:
            count, tokens, hidden, caches = carry
            # As a matrix, which lets tied embeddings serve as the head without a transposed copy.
            token = self.network.lm_head(model.norm(hidden[0])).argmax(-1)
            go_on = (token != stops).all() & (count + 1 < most)
            hidden = model.embed_tokens(token[None])
            hidden, caches = self.layers(self.span(hidden, length + count), hidden, caches, chosen & go_on, name=name)
            return (count + 1, torch.where(places == count, token, tokens), hidden, caches), go_on

        carry = places.new_zeros(()), torch.full_like(places, NO_TOKEN), last, list(caches)
        count, tokens, _, _ = repeat(step, carry, max_steps=max_tokens, name=name)
        return tokens, count
