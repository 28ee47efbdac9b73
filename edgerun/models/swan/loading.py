"""SWAN from its name: what it adds to the loading of any built-in model."""

from pathlib import Path

from edgerun.errors import InputError
from edgerun.models.loading import RANDOM, load_model
from edgerun.models.swan.config import CONFIGS
from edgerun.models.swan.convert import from_published, swin_from_imagenet
from edgerun.models.swan.methods import STAGES
from edgerun.models.swan.model import Swan
from edgerun.models.weights import load_strictly, read_weights

IMAGENET_SWIN = "microsoft/swin-tiny-patch4-window7-224"
_SWIN_SETTINGS = ("camera_width", "camera_heads", "camera_depths", "camera_window")


def load_swan(
    name: str,
    weights: str | Path | None = None,
    config: str | Path | None = None,
    *,
    seed: int = 0,
    for_training: bool = False,
) -> Swan:
    """As `load_model`. It also reads the authors' checkpoints, and without `weights`, `swan` has ImageNet's Swin-T."""
    model = load_model(
        Swan,
        CONFIGS,
        name,
        weights,
        config,
        seed=seed,
        for_training=for_training,
        convert=lambda tensors: (from_published(tensors, CONFIGS[name]), set(STAGES) - {"ste"}),
    )
    has_swin_t = all(getattr(model.config, key) == getattr(CONFIGS["swan"], key) for key in _SWIN_SETTINGS)
    if weights is None and has_swin_t:
        _load_imagenet(model)
    return model


def _load_imagenet(model: Swan) -> None:
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(IMAGENET_SWIN, "model.safetensors")
    except Exception as error:  # the hub's errors share no base with those of its HTTP client
        raise InputError(f"cannot download {IMAGENET_SWIN} ({error}); `--weights {RANDOM}` does without it") from error
    fresh = model.swin.fine_norm.state_dict(prefix="fine_norm.")
    load_strictly(model.swin, fresh | swin_from_imagenet(read_weights(Path(path))[0], model.config), IMAGENET_SWIN)
