"""A VLA from a name, and from a user's weights and settings."""

from dataclasses import asdict
from pathlib import Path

from edgerun.errors import InputError
from edgerun.models.loading import load_model
from edgerun.models.vla.config import CONFIGS
from edgerun.models.vla.model import Vla

_FREE_SETTINGS = ("camera_size", "kept_rows", "max_new_tokens")


def load_vla(
    name: str,
    weights: str | Path | None = None,
    config: str | Path | None = None,
    *,
    seed: int = 0,
    for_training: bool = False,
) -> Vla:
    model = load_model(Vla, CONFIGS, name, weights, config, seed=seed, for_training=for_training)
    if config and model.trained_stages and not for_training:
        # Other words, heads or spacings fit the same tensors, and would quietly change what they mean.
        before, after = asdict(load_model(Vla, CONFIGS, name, weights).config), asdict(model.config)
        if changed := [key for key in before if before[key] != after[key] and key not in _FREE_SETTINGS]:
            raise InputError(
                f"the weights were trained with other settings ({', '.join(changed)}); "
                "fine-tune them first with `edgerun train --weights --config`"
            )
    return model
