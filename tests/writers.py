"""A small language model, its bundle, and the two ways of asking it."""

import numpy as np
import smollm
import torch
from transformers import Qwen2Config, Qwen2ForCausalLM

import edgerun
from edgerun.models.decoder import NO_TOKEN

SIZES = {"hidden_size": 288, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
PROMPTS = [np.random.default_rng(length).integers(0, 600, length) for length in (11, 1, 8, 9, 16)]


def greedy(network, prompt, limit):
    return network.generate(torch.tensor(prompt)[None], max_new_tokens=limit, do_sample=False)[
        0, len(prompt) :
    ].tolist()


def written(runtime, prompt, limit, budget=None):
    frame = runtime.run({"prompt": prompt, "limit": np.array(limit)}, budget=budget)
    tokens, count = frame.outputs["tokens"], frame.outputs["count"]
    assert (tokens[count:] == NO_TOKEN).all() and frame.route["token"] == count
    return tokens[:count].tolist()


def small_network():
    """The fifth token of its answer to the first prompt is a stop token."""
    torch.manual_seed(0)
    config = Qwen2Config(vocab_size=600, num_hidden_layers=3, initializer_range=0.1, tie_word_embeddings=True, **SIZES)
    network = Qwen2ForCausalLM(config).eval()
    network.generation_config.eos_token_id = [greedy(network, PROMPTS[0], 5)[-1], 599]
    return network


def export_writer(network, path):
    model, example = smollm.BudgetedWriter(network, 16, 12, 8), {"prompt": PROMPTS[0], "limit": np.array(3)}
    return edgerun.export(model, path, example, budgets=[2, 3], capacities={"prompt": 16})
