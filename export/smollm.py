"""SmolLM2 from prompt to text in one launch, with each of its 30 layers behind a gate.

The budget is the number of layers that run. This network was not trained to skip layers, so every budget under 30
costs quality, and small ones give nonsense. It shows the mechanism and its speed.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import edgerun
from edgerun.models.decoder import Decoder
from edgerun.nn import top_mask

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, ANSWER_TOKENS, CHUNK_TOKENS = 256, 128, 64


class BudgetedWriter(nn.Module):
    def __init__(self, network: Any, prompt_tokens: int, answer_tokens: int, chunk_tokens: int) -> None:
        super().__init__()
        self.network, self.decoder = network, Decoder(network, prompt_tokens + answer_tokens)
        self.answer_tokens, self.chunk_tokens = answer_tokens, chunk_tokens
        self.stop_tokens = np.ravel(network.generation_config.eos_token_id or []).tolist()
        # The two ends matter most, so the middle layers go first.
        depth = torch.arange(len(network.model.layers))
        self.priority = nn.Buffer((depth - depth.float().mean()).abs())

    def forward(self, prompt: Tensor, prompt_count: Tensor, limit: Tensor, budget: Tensor) -> dict[str, Tensor]:
        """`prompt` holds token ids, and the answer has `limit` tokens at most."""
        chosen = top_mask(self.priority, budget)
        last, caches = self.decoder.read_prompt(prompt, prompt_count, chosen, self.chunk_tokens)
        tokens, count = self.decoder.generate(
            last, prompt_count, caches, chosen, max_tokens=self.answer_tokens, stop_tokens=self.stop_tokens, limit=limit
        )
        return {"tokens": tokens, "count": count}


def frame(tokenizer: Any, question: str, limit: int) -> dict[str, NDArray[np.int64]]:
    chat = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    return {"prompt": np.array(chat["input_ids"], np.int64), "limit": np.array(limit, np.int64)}


def recipe(weights: str = MODEL) -> dict[str, Any]:
    """The arguments of `edgerun.export`. `weights` is a name on the Hugging Face hub, or a folder."""
    network = AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32)
    return {
        "model": BudgetedWriter(network, PROMPT_TOKENS, ANSWER_TOKENS, CHUNK_TOKENS).eval(),
        "inputs": frame(AutoTokenizer.from_pretrained(weights), "Why should a driver slow down in fog?", limit=8),
        "budgets": range(1, len(network.model.layers) + 1),
        "capacities": {"prompt": PROMPT_TOKENS},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", nargs="+", metavar="QUESTION")
    parser.add_argument("--budget", type=int, help="layers to run; all if left out")
    parser.add_argument("--limit", type=int, default=ANSWER_TOKENS, help=f"tokens an answer, 1 to {ANSWER_TOKENS}")
    parser.add_argument("--weights", default=MODEL, help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--bundle", type=Path, help="keep the bundle here, or reuse the one that is")
    options = parser.parse_args()
    if not 1 <= options.limit <= ANSWER_TOKENS:
        parser.error(f"--limit must be from 1 to {ANSWER_TOKENS}")
    tokenizer = AutoTokenizer.from_pretrained(options.weights)
    try:
        with tempfile.TemporaryDirectory() as folder:
            bundle = options.bundle or Path(folder) / "smollm.edgerun"
            if not bundle.exists():
                edgerun.export(path=bundle, **recipe(options.weights))
            with edgerun.load(bundle) as runtime:
                for question in options.questions:
                    answer = runtime.run(frame(tokenizer, question, options.limit), budget=options.budget)
                    count = int(answer.outputs["count"])
                    print(tokenizer.decode(answer.outputs["tokens"][:count], skip_special_tokens=True))
                    print(f"[{count} tokens in {answer.latency_ms:.0f} ms, at {answer.budget} layers]")
    except edgerun.EdgerunError as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
