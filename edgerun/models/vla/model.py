"""The network, as the steps of a driving pass. A frame and each stage of training put them together.

The sequence is [prompt] [text, in training] [route queries] [speed queries] [three deviations] [two queries].
Attention is causal, so the last five act only through the choice of layers, and are dropped once it is made.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import Qwen2Config, Qwen2ForCausalLM

from edgerun.models.layers import MASKED, mlp
from edgerun.models.loading import BuiltInModel
from edgerun.models.vla.config import VlaConfig
from edgerun.models.vla.history import History, Observation, Waypoints
from edgerun.models.vla.routing import Deviations, Router, Scheduler, learned_tokens
from edgerun.models.vla.vision import Vision, initial_spread
from edgerun.models.vla.vocabulary import END, FIRST_DIGIT
from edgerun.nn import gated

ROUTING_TOKENS = 5
TARGET_SCALE_M = 10.0


class Prompt(NamedTuple):
    tokens: Tensor  # (batch, length, width): the image, the speed's digits, the two targets and the question
    image_tokens: Tensor


class Tokens(NamedTuple):
    """A sequence on its way through the layers. `text` is where a sentence to be learned lies in it."""

    hidden: Tensor
    text: range


class Vla(BuiltInModel):
    config: VlaConfig
    question: Tensor

    def __init__(self, config: VlaConfig) -> None:
        super().__init__()
        self.config = config
        self.trained_stages = set()
        width, wide, narrow = config.width, config.head_width, config.head_width // 2
        self.vision = Vision(config)
        self.language = Qwen2ForCausalLM(
            Qwen2Config(
                vocab_size=config.vocabulary_size,
                hidden_size=width,
                intermediate_size=config.mlp_width,
                num_hidden_layers=config.layers,
                num_attention_heads=config.heads,
                num_key_value_heads=config.key_value_heads,
                rope_parameters={"rope_type": "default", "rope_theta": config.rope_base},
                initializer_range=initial_spread(width),
                eos_token_id=END,
            )
        )
        self.target_encoder = nn.Sequential(nn.Linear(2, narrow), nn.ReLU(), mlp(narrow, wide, width))
        self.queries = learned_tokens(config.route_points + config.speed_points, width)
        self.route_head = nn.Sequential(
            nn.Linear(width, wide), nn.SiLU(), nn.Linear(wide, narrow), nn.SiLU(), nn.Linear(narrow, 2, bias=False)
        )
        self.speed_head = nn.Sequential(nn.Linear(width, narrow), nn.SiLU(), nn.Linear(narrow, 2, bias=False))
        self.deviations, self.scheduler, self.router = Deviations(config), Scheduler(config), Router(config)
        self.register_buffer("question", torch.tensor([config.vocabulary.encode(config.question)]), persistent=False)

    def prompt(self, seen: Observation) -> Prompt:
        embed = self.language.model.embed_tokens
        image_tokens = self.vision(seen.image)
        # Always three digits, so that the prompt's length is fixed and nothing is padded.
        tenths = (seen.speed_m_s * 10).round().long().clamp(0, 999)
        digits = torch.stack([tenths // 100, tenths // 10 % 10, tenths % 10], 1)
        targets = self.target_encoder(seen.targets_m / TARGET_SCALE_M)
        question = embed(self.question).expand(len(targets), -1, -1)
        return Prompt(torch.cat([image_tokens, embed(digits + FIRST_DIGIT), targets, question], 1), image_tokens)

    def sequence(self, prompt: Prompt, text: Tensor | None = None) -> Tokens:
        parts, start = [prompt.tokens], prompt.tokens.shape[1]
        if text is not None:
            parts.append(self.language.model.embed_tokens(text))
        hidden = torch.cat([*parts, self.queries.expand(len(prompt.tokens), -1, -1)], 1)
        return Tokens(hidden, range(start, hidden.shape[1] - self.queries.shape[1]))

    def assess(self, prompt: Prompt, history: History, text: Tensor | None = None) -> tuple[Tokens, Tensor]:
        """The first half of the prefix. Also returns what the history attended to."""
        tokens = self.sequence(prompt, text)
        deviations, attended = self.deviations(prompt.image_tokens, history)
        queries = torch.cat([self.scheduler.query, self.router.query], 1).expand(len(deviations), -1, -1)
        tokens = tokens._replace(hidden=torch.cat([tokens.hidden, deviations, queries], 1))
        return self.through(tokens, range(self.config.prefix_layers // 2)), attended

    def budget_features(self, assessed: Tokens) -> Tensor:
        return assessed.hidden[:, -ROUTING_TOKENS:-1]

    def route(self, assessed: Tokens, layers: Tensor) -> tuple[Tokens, Tensor]:
        """The rest of the prefix, under a budget of `layers` (batch,). Also returns the later layers' scores."""
        prefix, hidden = self.config.prefix_layers, assessed.hidden
        code = self.router.budget_code(layers - prefix)
        hidden = torch.cat([hidden[:, :-2], code[:, None], hidden[:, -1:]], 1)
        hidden = self.through(assessed._replace(hidden=hidden), range(prefix // 2, prefix)).hidden
        return assessed._replace(hidden=hidden[:, :-ROUTING_TOKENS]), self.router(hidden[:, -1], code)

    def through(self, tokens: Tokens, indices: Iterable[int]) -> Tokens:
        layer, hidden = self.layer_runner(tokens), tokens.hidden
        for index in indices:
            hidden = layer(index, hidden)
        return tokens._replace(hidden=hidden)

    def through_chosen(self, tokens: Tokens, chosen: Tensor) -> Tokens:
        """The layers after the prefix, each under its column of `chosen` (batch, routed layers)."""
        layer, hidden = self.layer_runner(tokens), tokens.hidden
        for index, when in enumerate(chosen.unbind(1), self.config.prefix_layers):
            hidden = gated(when, partial(layer, index), hidden, name=f"drive.{index}", optional=True)
        return tokens._replace(hidden=hidden)

    def layer_runner(self, tokens: Tokens) -> Callable[[int, Tensor], Tensor]:
        """What follows the text neither sees it nor counts its positions, so it is as without it."""
        decoder, text = self.language.model, tokens.text
        index = torch.arange(tokens.hidden.shape[1], device=tokens.hidden.device)
        after_text = index >= text.stop
        unseen = (index > index[:, None]) | (after_text[:, None] & (index >= text.start) & ~after_text)
        mask = torch.where(unseen, MASKED, 0.0)[None, None] if text else None  # None is causal
        rotation = decoder.rotary_emb(tokens.hidden, (index - after_text * len(text))[None])

        def run(layer: int, hidden: Tensor) -> Tensor:
            hidden = decoder.layers[layer](hidden, attention_mask=mask, position_embeddings=rotation)
            return hidden

        return run

    def waypoints(self, tokens: Tokens) -> Waypoints:
        hidden = self.language.model.norm(tokens.hidden[:, tokens.text.stop :])
        route, speed = hidden[:, : self.config.route_points], hidden[:, self.config.route_points :]
        return Waypoints(_running_sum(self.route_head(route)), _running_sum(self.speed_head(speed)))

    def text_logits(self, tokens: Tokens) -> Tensor:
        """For each word of the text, and for the one after its last."""
        hidden = tokens.hidden[:, tokens.text.start - 1 : tokens.text.stop]
        logits: Tensor = self.language.lm_head(self.language.model.norm(hidden))
        return logits


def _running_sum(steps: Tensor) -> Tensor:
    # `cumsum` would become a stage of its own, for a handful of points.
    earlier = torch.ones(steps.shape[1], steps.shape[1], device=steps.device).tril()
    return (earlier[..., None] * steps[:, None]).sum(2)
