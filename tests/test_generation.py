"""Text generation as one loop, and what the compiler does for it."""

import numpy as np
import pytest
import smollm
import torch
from helpers import ROOT, command, poison_temporaries, steps_of
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GemmaConfig,
    GemmaForCausalLM,
)
from writers import PROMPTS, SIZES, export_writer, greedy, small_network, written

import edgerun
from edgerun.bundle import open_bundle
from edgerun.models.decoder import Decoder
from edgerun.plan import Copy, Run, While, walk


@pytest.fixture(scope="module")
def network():
    return small_network()


@pytest.fixture(scope="module")
def bundle(network, tmp_path_factory):
    return export_writer(network, tmp_path_factory.mktemp("writer") / "m.edgerun")


@pytest.mark.parametrize("choice", [{"device": "cpu"}, {"device": "cpu", "engine": "torch"}, {"dispatch": "graph"}])
def test_it_writes_what_transformers_writes(network, bundle, choice, simulated_gpu):
    with edgerun.load(bundle, precision="fp32", **choice) as runtime:
        for prompt, limit in zip(PROMPTS, (12, 12, 1, 7, 99), strict=True):
            poison_temporaries(runtime)
            simulated_gpu.calls.clear()
            assert written(runtime, prompt, limit) == greedy(network, prompt, min(limit, 12))
            assert simulated_gpu.calls["cuGraphLaunch"] == (runtime.dispatch == "graph")
        assert len(written(runtime, PROMPTS[0], 12)) == 5


def test_a_smaller_budget_equals_the_network_without_that_layer(network, bundle, monkeypatch):
    monkeypatch.setattr(network.model.layers[1], "forward", lambda hidden, *others, **options: hidden)
    with edgerun.load(bundle, device="cpu") as runtime:
        assert written(runtime, PROMPTS[3], 12, budget=2) == greedy(network, PROMPTS[3], 12)


def test_a_bad_prompt_is_refused_and_the_next_is_answered(network, bundle):
    with edgerun.load(bundle, device="cpu") as runtime:
        for prompt, message in (
            (np.ones(17, int), "16"),
            (np.ones(0, int), "empty"),
            (np.array([600]), "out of range"),
        ):
            with pytest.raises(edgerun.EdgerunError, match=message):
                written(runtime, prompt, 4)
        assert written(runtime, PROMPTS[2], 4) == greedy(network, PROMPTS[2], 4)


def test_no_token_copies_a_cache_and_each_large_weight_is_held_once(network, bundle):
    plan, cache_bytes = open_bundle(bundle).plan, 2 * 28 * 72 * 4
    for loop in steps_of(bundle, While):
        writes = [run for run in walk(loop.body) if isinstance(run, Run) and plan.stages[run.stage].kernel]
        assert len(writes) == 6 and all(run.inputs[0] == run.outputs[0] for run in writes)
        for step in walk(loop.body):
            made = [step.target] if isinstance(step, Copy) else getattr(step, "outputs", ())
            assert step in writes or all(plan.tensors[name].size_bytes() < cache_bytes for name in made)
    shared = {name for run in steps_of(bundle, Run) for name in run.inputs[len(plan.stages[run.stage].data_inputs) :]}
    large = [weight.nbytes for weight in network.parameters() if weight.nbytes >= 1 << 17]
    assert sorted(plan.tensors[name].size_bytes() for name in shared) == sorted(large)


def test_fp16_halves_the_caches_and_the_shared_weights(network, bundle, simulated_gpu):
    plan = open_bundle(bundle).plan
    assert all(plan.tensors[run.inputs[0]].half for run in steps_of(bundle, Run) if plan.stages[run.stage].kernel)
    assert all(port.half for stage in plan.stages.values() for port in stage.inputs[len(stage.data_inputs) :])
    for device in ("cpu", "cuda"):
        with edgerun.load(bundle, device=device, precision="fp16") as runtime:
            assert written(runtime, PROMPTS[0], 3) == greedy(network, PROMPTS[0], 3)


def test_every_stage_builds_with_tensorrt_rtx(bundle):
    assert edgerun.build(bundle, engine="tensorrt-rtx", device="cpu").built


def test_a_model_whose_layers_are_not_the_whole_story_is_refused():
    with pytest.raises(edgerun.InputError, match="gemma"):
        Decoder(GemmaForCausalLM(GemmaConfig(vocab_size=8, num_hidden_layers=1, **SIZES)), 8)


QUESTIONS = [
    "What is the capital of France?",
    "Why should a driver keep a distance?",
    "Write a haiku about rain.",
    "What is 17 plus 25?",
    "Name three sensors on a self-driving car.",
    "Translate 'good morning' into German.",
    "Write a Python function that reverses a list.",
    "Hi",
    "Qu'est-ce qu'un rond-point ? 🚗",
    "Summarise this: " + "The lorry stopped at the crossing while the children walked by. " * 12,
]


@pytest.mark.slow
def test_smollm_answers_as_transformers_does(tmp_path):
    bundle, tokenizer = tmp_path / "smollm.edgerun", AutoTokenizer.from_pretrained(smollm.MODEL)
    printed = command(ROOT / "export/smollm.py", "--bundle", bundle, QUESTIONS[0])
    assert "Paris" in printed.stdout, printed.stderr
    network = AutoModelForCausalLM.from_pretrained(smollm.MODEL, dtype=torch.float32)
    with edgerun.load(bundle, precision="fp32") as runtime:
        for question in QUESTIONS:
            prompt = smollm.frame(tokenizer, question, 40)["prompt"]
            assert written(runtime, prompt, 40) == greedy(network, prompt, 40), question
        with pytest.raises(edgerun.InputError, match="256"):
            runtime.run(smollm.frame(tokenizer, QUESTIONS[-1] * 2, 40))
    assert edgerun.build(bundle, engine="tensorrt-rtx", device="cpu").built
