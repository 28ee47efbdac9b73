"""Greedy generation with SmolLM2-135M's shape, against `transformers`' own `generate` on the same layers."""

import copy
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.race.terms import Arrays, Workload, import_recipe
from edgerun.nn import top_mask

_SHAPE: dict[str, Any] = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
    "initializer_range": 1 / 24,
    "eos_token_id": None,
}
_BUDGETS: list[float] = [15, 30]
_PROMPT_TOKENS, _ANSWER_TOKENS, _PROMPTS = 40, 64, 2
# One token that rounding flips changes all after it, so only the first few are compared, where none is a near tie.
_TOKENS_COMPARED, _LEAST_LEAD = 3, 0.05


class _Generate(nn.Module):
    """What a user of `transformers` would write: for each budget, a network of only those layers."""

    def __init__(self, network: Any, priority: Tensor, **options: Any) -> None:
        super().__init__()
        self.networks, self.options = nn.ModuleDict(), options
        for budget in map(int, _BUDGETS):
            shorter = self.networks[str(budget)] = copy.deepcopy(network)
            shorter.set_attn_implementation("sdpa")
            shorter.model.layers = nn.ModuleList(itertools.compress(shorter.model.layers, top_mask(priority, budget)))
            shorter.config.num_hidden_layers = budget
            for index, layer in enumerate(shorter.model.layers):
                layer.self_attn.layer_idx = index

    def generate(self, prompt: Tensor, limit: int, budget: int, **options: Any) -> Any:
        network: Any = self.networks[str(budget)]
        return network.generate(prompt[None], max_new_tokens=limit, do_sample=False, **self.options, **options)

    def forward(self, prompt: Tensor, prompt_count: Tensor, limit: Tensor, budget: Tensor) -> dict[str, Tensor]:
        length = int(prompt_count)
        tokens = self.generate(prompt[:length], int(limit), int(budget))[0, length:]
        return {"tokens": tokens, "count": torch.tensor(len(tokens))}


def workload(name: str) -> Workload:
    recipe = import_recipe("smollm")
    torch.manual_seed(0)
    network = LlamaForCausalLM(LlamaConfig(**_SHAPE)).eval()
    model = recipe.BudgetedWriter(network, recipe.PROMPT_TOKENS, recipe.ANSWER_TOKENS, recipe.CHUNK_TOKENS)
    stock = _Generate(network, model.priority)
    # With a static cache, `generate` compiles its step and replays it as a CUDA graph.
    compiled = copy.copy(stock)
    compiled.options = {"cache_implementation": "static"}

    rng = np.random.default_rng(0)
    prompts = (rng.integers(0, _SHAPE["vocab_size"], _PROMPT_TOKENS) for _ in itertools.count())
    clear = (prompt for prompt in prompts if _has_no_near_tie(stock, torch.from_numpy(prompt)))
    frames = [{"prompt": prompt, "limit": np.array(_ANSWER_TOKENS)} for prompt in itertools.islice(clear, _PROMPTS)]
    example, capacities = {**frames[0], "limit": np.array(_TOKENS_COMPARED)}, {"prompt": recipe.PROMPT_TOKENS}
    arguments = {"model": model, "inputs": example, "budgets": _BUDGETS, "capacities": capacities}
    note = (
        f"SmolLM2-135M's shape with random weights; a frame reads {_PROMPT_TOKENS} tokens and writes {_ANSWER_TOKENS}"
    )
    return Workload(name, note, arguments, frames, _BUDGETS, _difference, stock, self_compiling=compiled)


def _has_no_near_tie(stock: _Generate, prompt: Tensor) -> bool:
    for budget in map(int, _BUDGETS):
        found = stock.generate(prompt, _TOKENS_COMPARED, budget, output_logits=True, return_dict_in_generate=True)
        best, second = torch.cat(found.logits).topk(2).values.T
        if (best - second).min() < _LEAST_LEAD:
            return False
    return True


def _difference(found: Arrays, expected: Arrays) -> float:
    same = np.array_equal(found["tokens"][:_TOKENS_COMPARED], expected["tokens"][:_TOKENS_COMPARED])
    return float(not same or found["count"] != expected["count"])
