"""A built-in model from its name, and from a user's weights and settings."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from edgerun.errors import InputError
from edgerun.models.settings import changed_config, read_config
from edgerun.models.weights import load_strictly, read_weights, write_weights

RANDOM = "random"

logger = logging.getLogger(__name__)


class BuiltInModel(nn.Module):
    """Built from its settings alone."""

    config: Any
    trained_stages: set[str]


Model = TypeVar("Model", bound=BuiltInModel)
# Tensors from a file that edgerun did not write -> the model's own, and the stages that they have been through.
Converter = Callable[[dict[str, Tensor]], tuple[dict[str, Tensor], set[str]]]


def packaged_weights(name: str) -> Path:
    return Path(__file__).parent / name.removesuffix("-tiny") / f"{name}.safetensors"


def load_model(
    build: Callable[[Any], Model],
    configs: Mapping[str, Any],
    name: str,
    weights: str | Path | None = None,
    config: str | Path | None = None,
    *,
    seed: int = 0,
    for_training: bool = False,
    convert: Converter | None = None,
) -> Model:
    """`weights` is a safetensors file, a tiny model's name for its packaged ones, or "random"; `config` is a TOML file.

    Without `weights`, a tiny model has its packaged ones unless it is to be trained, and any other is random.
    For training, tensors that `config` reshapes start afresh.
    """
    if name not in configs:
        raise InputError(f"there is no model named '{name}'; choose {' or '.join(configs)}")
    chosen = name if weights is None and not for_training else str(weights)
    if chosen in configs and chosen.endswith("-tiny"):
        weights = packaged_weights(chosen)
    tensors, saved, trained = None, configs[name], set[str]()
    if weights is not None and str(weights) != RANDOM:
        tensors, saved, trained = _read(Path(weights), name, saved, convert)
    settings = read_config(Path(config), saved) if config else saved
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = build(settings).eval()
    model.trained_stages = trained
    if tensors is not None:
        _load(model, tensors, saved, weights, for_training)
    return model


def save_model(model: BuiltInModel, name: str, path: Path) -> None:
    write_weights(path, model.state_dict(), describe(model, name))


def describe(model: BuiltInModel, name: str) -> dict[str, object]:
    return {"model": name, "config": asdict(model.config), "trained": sorted(model.trained_stages)}


def _read(path: Path, name: str, base: Any, convert: Converter | None) -> tuple[dict[str, Tensor], Any, set[str]]:
    if path.suffix in (".pth", ".pt"):
        raise InputError(f"{path} is a pickle, which can run code; save its state_dict with safetensors, and pass that")
    tensors, record = read_weights(path)
    if not record:
        if convert is None:
            raise InputError(f"{path} was not written by `edgerun train`, and {name} reads no other weights")
        tensors, trained = convert(tensors)
        return tensors, base, trained
    if record.get("model") != name:
        raise InputError(f"{path} holds weights of {record.get('model')}, not of {name}")
    tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith("optimizer/")}
    return tensors, changed_config(base, record["config"], path), set(record["trained"])


def _load(model: BuiltInModel, tensors: dict[str, Tensor], saved: Any, source: object, for_training: bool) -> None:
    fresh, before, after = model.state_dict(), asdict(saved), asdict(model.config)
    if changed := [key for key in before if after[key] != before[key]]:
        reshaped = [key for key in fresh if key in tensors and tensors[key].shape != fresh[key].shape]
        if for_training:
            logger.info("%d tensors have another shape under these settings, and start afresh", len(reshaped))
            tensors |= {key: fresh[key] for key in reshaped}
        elif reshaped or "classes" in changed:
            raise InputError(
                f"{source} was trained with other settings ({', '.join(changed)}); "
                "fine-tune it first with `edgerun train --weights --config`"
            )
    load_strictly(model, tensors, source)
