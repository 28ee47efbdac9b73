"""Weights and training checkpoints: safetensors files with a format version and a JSON record."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from edgerun.errors import CheckError, InputError
from edgerun.files import write_atomically

FORMAT_VERSION = 1
_RECORD = "edgerun"


def write_weights(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    """Tensors that no one could load again are refused, so that they never replace a file that is good."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    if spoiled := _not_finite(plain):
        raise CheckError(f"{spoiled[0]} is not finite, so {path} is left as it was")
    write_atomically(path, save(plain, {_RECORD: json.dumps({"format": FORMAT_VERSION, **record})}))


def read_weights(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the record, which is empty if edgerun did not write the file."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            record = dict(json.loads((file.metadata() or {}).get(_RECORD, "{}")))
    except (OSError, SafetensorError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from error
    if (version := record.get("format", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{path} has format {version!r:.40}, and this edgerun reads {FORMAT_VERSION}; upgrade edgerun")
    return tensors, record


def _not_finite(tensors: Mapping[str, Tensor]) -> list[str]:
    return [name for name, tensor in tensors.items() if not tensor.isfinite().all()]


def load_strictly(module: nn.Module, tensors: Mapping[str, Tensor], source: object) -> None:
    """Load every tensor of `module`, or none, with an error that names what does not fit."""
    wanted = module.state_dict()
    faults = {
        "missing": [name for name in wanted if name not in tensors],
        "unexpected": [name for name in tensors if name not in wanted],
        "of another shape": [
            f"{name} is {list(tensors[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in tensors and tensors[name].shape != tensor.shape
        ],
        "not finite": _not_finite(tensors),
    }
    found = [f"{len(names)} {fault} ({'; '.join(names[:3])})" for fault, names in faults.items() if names]
    if found:
        raise InputError(f"the tensors of {source} do not fit the model: {', '.join(found)}")
    module.load_state_dict(tensors)
