"""Models written for other tools, each against its own source. `docs/models.md` lists the results."""

import warnings

import numpy as np
import onnx
import pytest
import torch
import transformers
from helpers import assert_same, eager, floats, relative_error, stock_onnx_runtime

import edgerun

slow = pytest.mark.slow
LANGUAGE = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "use_cache": False,
}


def words(seed, count=8):
    return {"input_ids": np.random.default_rng(seed).integers(0, 50, (1, count))}


def rows(seed):
    return {"x": floats(4, 8, seed=seed) * (-1) ** seed * (1 + 3 * seed)}


def picture(seed):
    return {"pixel_values": floats(1, 3, 32, 32, seed=seed)}


def routes_of_matching(bundle, source, frames):
    """Also builds every stage with TensorRT-RTX."""
    with edgerun.load(bundle, device="cpu", precision="fp32") as runtime:
        results = [(runtime.run(frame), source(frame)) for frame in frames]
    for found, expected in results:
        assert_same(found.outputs, expected, 1e-5)
    print(max(relative_error(found.outputs[name], wanted[name]) for found, wanted in results for name in wanted))
    edgerun.build(bundle, engine="tensorrt-rtx", device="cpu")
    return {tuple(found.route.values()) for found, _ in results}


def check_module(export, make, frame_of):
    torch.manual_seed(0)
    model = make().eval()
    return routes_of_matching(export(model, frame_of(0)), lambda frame: eager(model, frame), map(frame_of, range(6)))


def saved(model, path, frame, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        inputs = tuple(map(torch.tensor, frame.values()))
        torch.onnx.export(model, inputs, path, input_names=list(frame), verbose=False, **options)
    return path


def check_file(path, tmp_path, frames):
    return routes_of_matching(edgerun.export(path, tmp_path / "m.edgerun", frames[0]), stock_onnx_runtime(path), frames)


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.deep, self.head = (torch.nn.Linear(8, 8) for _ in range(3))


class EarlyExit(Layers):
    def forward(self, x):
        guess = self.stem(x)
        sure = guess.softmax(-1).amax(-1).mean() > 0.6
        return torch.cond(sure, lambda h: h.softmax(-1), lambda h: self.head(self.deep(h).relu()).softmax(-1), (guess,))


class UntilSmall(Layers):
    def forward(self, x):
        def step(trips, h):
            return trips + 1, h / 2 + self.deep(h).tanh() / 9

        return torch.while_loop(lambda trips, h: (trips < 9) & (h.abs().max() > 3), step, (torch.tensor(0), x))[1]


class Scripted(Layers):
    def forward(self, x):
        steps = []
        for row in range(4):
            steps.append(self.stem(x[row]))
        h = torch.stack(steps)
        while bool(h.abs().max() > 3):
            h = self.deep(h) / 2 if bool(h.sum() > 0) else h / 3
        return h


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = torch.nn.LSTM(8, 8, bidirectional=True), torch.nn.GRU(16, 8)

    def forward(self, x):
        return self.gru(self.lstm(x[:, None])[0])[0]


def test_an_early_exit_by_torch_cond(export):
    assert check_module(export, EarlyExit, rows) == {(0,), (1,)}


def test_torch_while_loop(export):
    routes = check_module(export, UntilSmall, rows)
    assert (0,) in routes and len(routes) > 2


def test_recurrent_layers(export):
    assert check_module(export, Recurrent, rows) == {(8, 4)}  # trips, in both directions and in one


def test_torchscript_control_flow(tmp_path):
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted = torch.jit.script(Scripted())
    path = saved(scripted, tmp_path / "m.onnx", rows(0), dynamo=False, opset_version=14)
    assert len(check_file(path, tmp_path, [rows(seed) for seed in range(6)])) > 2


def mixtral(**more):
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**LANGUAGE, num_local_experts=4, **more))


def test_a_mixture_of_experts(export):
    check_module(export, mixtral, words)


def test_experts_chosen_in_python_are_refused(export):
    with pytest.raises(edgerun.ExportError, match=r"'model.layers.0.mlp.experts'.*depends on a tensor's value.*switch"):
        export(mixtral(experts_implementation="eager"), words(0))


def from_config(model, config, **settings):
    return lambda: getattr(transformers, model)(getattr(transformers, f"{config}Config")(**settings))


@slow
@pytest.mark.parametrize(
    ("make", "frame_of"),
    [
        (
            from_config("Qwen3MoeForCausalLM", "Qwen3Moe", **LANGUAGE, num_experts=4, num_experts_per_tok=2),
            lambda seed: words(seed, 1),
        ),
        (from_config("GPT2LMHeadModel", "GPT2", n_embd=32, n_layer=1, n_head=4, use_cache=False), words),
        (from_config("T5EncoderModel", "T5", vocab_size=50, d_model=32, d_ff=32, num_layers=1), words),
        (
            from_config("MambaModel", "Mamba", vocab_size=50, hidden_size=16, num_hidden_layers=1, use_cache=False),
            words,
        ),
        (
            from_config("SwinModel", "Swin", image_size=32, embed_dim=8, depths=[2], num_heads=[2], window_size=4),
            picture,
        ),
        (from_config("SegformerForSemanticSegmentation", "Segformer", depths=[1] * 4), picture),
    ],
    ids=["qwen3-moe", "gpt-2", "t5", "mamba", "swin", "segformer"],
)
def test_transformers_modules(make, frame_of, export):
    check_module(export, make, frame_of)


@slow
def test_llama_saved_with_the_attention_operator(tmp_path):
    model = from_config("LlamaModel", "Llama", **LANGUAGE)().eval()
    path = saved(model, tmp_path / "m.onnx", words(0), opset_version=23)
    assert "Attention" in {node.op_type for node in onnx.load(path).graph.node}
    check_file(path, tmp_path, [words(seed) for seed in range(3)])


def downloaded(repository, file):
    from huggingface_hub import hf_hub_download

    return hf_hub_download(repository, file)


def sentences(seed):
    random = np.random.default_rng(seed)
    mask = (np.arange(24) < random.integers(3, 25, (2, 1))).astype("int64")
    return {
        "input_ids": random.integers(1000, 9000, mask.shape) * mask,
        "attention_mask": mask,
        "token_type_ids": 0 * mask,
    }


@slow
def test_a_published_encoder_with_symbolic_axes(tmp_path):
    check_file(downloaded("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), tmp_path, [sentences(s) for s in range(3)])


@slow
@pytest.mark.parametrize(
    ("repository", "file", "inputs", "message"),
    [
        ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx", sentences(0), "quantis.*float model.*node '"),
        (
            "rhasspy/piper-voices",
            "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
            {"input": words(0)["input_ids"], "input_lengths": np.array([8]), "scales": np.array([0.6, 1, 0.8], "f")},
            "random numbers; pass the noise in.*node '",
        ),
    ],
    ids=["dynamic quantisation", "speech"],
)
def test_published_models_that_are_refused(repository, file, inputs, message, tmp_path):
    with pytest.raises(edgerun.ExportError, match=message):
        edgerun.export(downloaded(repository, file), tmp_path / "m.edgerun", inputs)
