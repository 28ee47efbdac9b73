"""Reads frames from the files that `--inputs` names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edgerun.bundle import open_bundle
from edgerun.errors import InputError, first_line
from edgerun.plan import Array, Tensor


@dataclass(frozen=True)
class FrameFiles:
    """The frames of a folder, or one frame. `common` is what every frame gets besides its own file."""

    common: dict[str, Array]
    folder_files: list[Path]

    def __len__(self) -> int:
        return len(self.folder_files) or 1

    def frame(self, position: int) -> dict[str, Array]:
        own = read_archive(self.folder_files[position]) if self.folder_files else {}
        return _joined(self.common, own)

    def frames(self, most: int | None = None) -> list[dict[str, Array]]:
        return [self.frame(position) for position in range(len(self))[:most]]


def read_frame_files(arguments: Sequence[str], types: Mapping[str, Tensor], ragged: Sequence[str] = ()) -> FrameFiles:
    """`types` gives raw files their shape and type. A `ragged` input may have any number of rows."""
    common: dict[str, Array] = {}
    folder_files: list[Path] = []
    for argument in arguments:
        name, equals, file = argument.partition("=")
        if Path(argument).is_dir():
            files = [path for path in Path(argument).glob("[!.]*") if path.suffix.lower() == ".npz"]
            if not files:
                raise InputError(f"{argument} holds no .npz files")
            folder_files += sorted(files, key=_natural_order)
            continue
        if equals and not Path(argument).exists():
            arrays = {name: _read_array(name, Path(file).expanduser(), types, name in ragged)}
        else:
            arrays = read_archive(Path(argument))
        common = _joined(common, arrays)
    return FrameFiles(common, folder_files)


def files_for_bundle(bundle: Path, arguments: Sequence[str]) -> FrameFiles:
    # Only a raw file needs the plan, and opening a bundle reads all of it.
    plan = open_bundle(bundle).plan if any(argument.lower().endswith(".bin") for argument in arguments) else None
    return read_frame_files(arguments, plan.given_inputs if plan else {}, list(plan.row_counts) if plan else ())


def _joined(first: dict[str, Array], second: dict[str, Array]) -> dict[str, Array]:
    if twice := first.keys() & second.keys():
        raise InputError(f"input '{min(twice)}' is given twice")
    return first | second


def _natural_order(path: Path) -> list[str]:
    """Frame 2 comes before frame 10, which matters to a model with state."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]


def _load(path: Path) -> Array | dict[str, Array]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            # Other files in the archive, such as those that macOS adds, come as bytes.
            return {name: array for name, array in loaded.items() if isinstance(array, np.ndarray)}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # NumPy, zipfile and each decompressor raise their own
        cause = "it holds something else" if "pickle" in str(error) else first_line(error)
        raise InputError(f"{path} is not a whole .npz or .npy file of plain arrays: {cause}") from error


def read_archive(path: Path) -> dict[str, Array]:
    arrays = _load(path)
    if not isinstance(arrays, dict):
        raise InputError(f"{path} holds one array with no name; give it as NAME={path}")
    return arrays


def _read_array(name: str, path: Path, types: Mapping[str, Tensor], ragged: bool) -> Array:
    # np.save adds its header to an open file of any name, and 128 bytes would pass for whole rows.
    if path.suffix.lower() != ".bin" or _has_npy_header(path):
        array = _load(path)
        if isinstance(array, dict):
            raise InputError(f"{path} holds named arrays; give it without '{name}='")
        return array
    if name not in types:
        known = f"the model takes {', '.join(types)}" if types else "use a .npy file here"
        raise InputError(f"the shape and type of raw input '{name}' are not known; {known}")
    tensor, size_bytes = types[name], path.stat().st_size
    row_bytes = tensor.size_bytes() // tensor.shape[0] if ragged else 0
    if size_bytes % row_bytes if ragged else size_bytes != tensor.size_bytes():
        wanted = f"rows of {row_bytes}" if ragged else tensor.size_bytes()
        raise InputError(f"{path} has {size_bytes} bytes, but input '{name}' ({tensor}) takes {wanted}")
    array = np.fromfile(path, tensor.dtype).reshape((-1, *tensor.shape[1:]) if ragged else tensor.shape)
    if array.dtype == bool and array.view(np.uint8).max(initial=0) > 1:
        raise InputError(f"{path} holds bytes other than 0 and 1, but input '{name}' is bool")
    return array


def _has_npy_header(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
