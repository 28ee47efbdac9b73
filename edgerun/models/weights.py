"""Weights and training checkpoints: safetensors files with a format version and a JSON record."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from edgerun.errors import InputError
from edgerun.files import write_atomically

FORMAT_VERSION = 1
_RECORD = "edgerun"


def write_weights(path: Path, tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, save(plain, {_RECORD: json.dumps({"format": FORMAT_VERSION, **record})}))


def read_weights(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the record, which is empty if edgerun did not write the file."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            record = json.loads((file.metadata() or {}).get(_RECORD, "{}"))
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from error
    if record.get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise InputError(f"{path} has format {record['format']}, newer than {FORMAT_VERSION}; upgrade edgerun")
    return tensors, record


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
        "not finite": [name for name, tensor in tensors.items() if not tensor.isfinite().all()],
    }
    found = [f"{len(names)} {fault} ({'; '.join(names[:3])})" for fault, names in faults.items() if names]
    if found:
        raise InputError(f"the tensors of {source} do not fit the model: {', '.join(found)}")
    module.load_state_dict(tensors)
