"""A model from a name, and from a user's weights and settings."""

import logging
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from edgerun.errors import InputError
from edgerun.models.swan.config import CONFIGS, SwanConfig, changed_config, read_config
from edgerun.models.swan.convert import from_published, swin_from_imagenet
from edgerun.models.swan.methods import STAGES
from edgerun.models.swan.model import Swan
from edgerun.models.weights import load_strictly, read_weights, write_weights

TINY_WEIGHTS = Path(__file__).with_name("swan-tiny.safetensors")
IMAGENET_SWIN = "microsoft/swin-tiny-patch4-window7-224"
RANDOM = "random"
_SWIN_SETTINGS = ("camera_width", "camera_heads", "camera_depths", "camera_window")

logger = logging.getLogger(__name__)


def load_swan(
    name: str,
    weights: str | Path | None = None,
    config: str | Path | None = None,
    *,
    seed: int = 0,
    for_training: bool = False,
) -> Swan:
    """`weights` is a safetensors file, "swan-tiny" for the packaged ones, or "random"; `config` is a TOML file.

    Without `weights`, `swan-tiny` has its packaged ones unless it is to be trained, and `swan` has ImageNet's
    Swin-T and is otherwise random. For training, tensors that `config` reshapes start afresh.
    """
    if name not in CONFIGS:
        raise InputError(f"there is no model named '{name}'; choose {' or '.join(CONFIGS)}")
    if str(weights) == "swan-tiny" or (weights is None and name == "swan-tiny" and not for_training):
        weights = TINY_WEIGHTS
    tensors, saved, trained = None, CONFIGS[name], set[str]()
    if weights is not None and str(weights) != RANDOM:
        tensors, saved, trained = _read(Path(weights), name)
    settings = read_config(Path(config), saved) if config else saved
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = Swan(settings).eval()
    model.trained_stages = trained
    if tensors is not None:
        _load(model, tensors, saved, weights, for_training)
    elif weights is None and all(getattr(settings, key) == getattr(CONFIGS["swan"], key) for key in _SWIN_SETTINGS):
        _load_imagenet(model)
    return model


def save_swan(model: Swan, name: str, path: Path) -> None:
    write_weights(path, model.state_dict(), describe(model, name))


def describe(model: Swan, name: str) -> dict[str, object]:
    return {"model": name, "config": asdict(model.config), "trained": sorted(model.trained_stages)}


def _read(path: Path, name: str) -> tuple[dict[str, Tensor], SwanConfig, set[str]]:
    if path.suffix in (".pth", ".pt"):
        raise InputError(f"{path} is a pickle, which can run code; save its state_dict with safetensors, and pass that")
    tensors, record = read_weights(path)
    if not record:
        return from_published(tensors, CONFIGS[name]), CONFIGS[name], set(STAGES) - {"ste"}
    if record.get("model") != name:
        raise InputError(f"{path} holds weights of {record.get('model')}, not of {name}")
    tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith("optimizer/")}
    return tensors, changed_config(CONFIGS[name], record["config"], path), set(record["trained"])


def _load(model: Swan, tensors: dict[str, Tensor], saved: SwanConfig, source: object, for_training: bool) -> None:
    fresh = model.state_dict()
    if model.config != saved:
        reshaped = [key for key in fresh if key in tensors and tensors[key].shape != fresh[key].shape]
        if for_training:
            logger.info("%d tensors have another shape under these settings, and start afresh", len(reshaped))
            tensors |= {key: fresh[key] for key in reshaped}
        elif reshaped or model.config.classes != saved.classes:
            changed = [key for key in asdict(saved) if getattr(model.config, key) != getattr(saved, key)]
            raise InputError(
                f"{source} was trained with other settings ({', '.join(changed)}); "
                "fine-tune it first with `edgerun train --weights --config`"
            )
    load_strictly(model, tensors, source)


def _load_imagenet(model: Swan) -> None:
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(IMAGENET_SWIN, "model.safetensors")
    except Exception as error:  # the hub's errors share no base with those of its HTTP client
        raise InputError(f"cannot download {IMAGENET_SWIN} ({error}); `--weights {RANDOM}` does without it") from error
    fresh = model.swin.fine_norm.state_dict(prefix="fine_norm.")
    load_strictly(model.swin, fresh | swin_from_imagenet(read_weights(Path(path))[0], model.config), IMAGENET_SWIN)
