"""Writes a bundle so that its path holds the old one or the new one, whole, at every moment."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from edgerun import bundle_check, files, serial
from edgerun.bundle import (
    EXPORTED_FOLDERS,
    FORMAT,
    FORMAT_VERSION,
    MANIFEST,
    MAX_MANIFEST_BYTES,
    STAGE_FOLDER,
    Example,
    Manifest,
    content_sha256,
    read_envelope,
)
from edgerun.errors import BundleError, ExportError
from edgerun.plan import Array, Plan
from edgerun.plan_check import require

_NAMED_BY_CONTENT = re.compile(r".*-[0-9a-f]{12}\.onnx|[0-9a-f]{32}\.bin")


class BundleWriter:
    """Collects a bundle's files in a staging folder. Equal content is stored once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checksums: dict[str, str] = {}

    def add_stage(self, name: str, model: bytes) -> str:
        return self._add(f"{STAGE_FOLDER}/{files.safe_name(name)}-{{:.12}}.onnx", model)

    def add_array(self, folder: str, array: Array) -> str:
        return self._add(f"{folder}/{{:.32}}.bin", np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def finish(self, plan: Plan, examples: tuple[Example, ...], references: dict[str, tuple[str, ...]]) -> None:
        """What could not be loaded is refused here, before it replaces a bundle that can."""
        manifest = Manifest(plan, examples, references, self.checksums)
        try:
            bundle_check.check_manifest(manifest, bundle_check.file_sizes(self.folder, EXPORTED_FOLDERS))
            bundle_check.check_stage_files(self.folder, plan, self.checksums)
            content = serial.to_json(manifest)
            header = {"format": FORMAT, "version": FORMAT_VERSION, "sha256": content_sha256(content)}
            text = json.dumps({**header, "content": content}, indent=1).encode()
            require(len(text) <= MAX_MANIFEST_BYTES, f"its plan is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
        except ValueError as error:
            raise ExportError(f"the model cannot be a bundle: {error}") from error
        self._write(MANIFEST, text)

    def _add(self, pattern: str, data: bytes | memoryview) -> str:
        checksum = files.sha256(data)
        name = pattern.format(checksum)
        if name not in self.checksums:
            self._write(name, data)
            self.checksums[name] = checksum
        return name

    def _write(self, name: str, data: bytes | memoryview) -> None:
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        with files.writing(self.folder / name) as file:
            file.write(data)


@contextmanager
def writing_bundle(path: str | os.PathLike[str]) -> Iterator[BundleWriter]:
    """Create or replace a bundle."""
    path = Path(os.path.realpath(path))
    try:
        # Inside a folder that exists, which may be a mount or stand in one that cannot be written.
        beside = path / MANIFEST if _is_replaceable(path) else path
        beside.parent.mkdir(parents=True, exist_ok=True)
        with files.temporary_beside(beside, Path.mkdir) as staging:
            yield (writer := BundleWriter(staging))
            if _is_replaceable(path):
                _replace_contents(path, writer)
            else:
                _sync_folders(staging)
                staging.rename(path)
                files.sync_folder(path.parent)
    except OSError as error:
        raise BundleError(f"cannot write {path}: {error.strerror or error}") from error


def _is_replaceable(path: Path) -> bool:
    """False where there is nothing. Anything but a bundle, or a folder with no more than a start of one, is refused."""
    if not path.exists():
        return False
    try:
        if not path.is_dir() or not _holds_only_leftovers(path):
            read_envelope(path)
        bundle_check.file_sizes(path, EXPORTED_FOLDERS)
    except (BundleError, ValueError) as error:
        raise BundleError(f"{path} exists and is not a bundle; choose another path, or remove it first") from error
    return True


def _holds_only_leftovers(path: Path) -> bool:
    ours = {*(path / folder for folder in EXPORTED_FOLDERS), *_exported_files(path)}
    entries = (entry for folder in ("", *EXPORTED_FOLDERS) for entry in (path / folder).glob("*"))
    return all(entry in ours or files.TEMPORARY_NAME.fullmatch(entry.name) for entry in entries)


def _exported_files(path: Path) -> set[Path]:
    found = (file for folder in EXPORTED_FOLDERS for file in (path / folder).glob("*"))
    return {file for file in found if _NAMED_BY_CONTENT.fullmatch(file.name)}


def _replace_contents(path: Path, writer: BundleWriter) -> None:
    """New files go in beside the old, then the manifest changes. Built engines and the user's own files stay."""
    with files.locked(path):
        for name in writer.checksums:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (writer.folder / name).replace(path / name)
        _sync_folders(path)
        (writer.folder / MANIFEST).replace(path / MANIFEST)
        files.sync_folder(path)
        for file in _exported_files(path).difference(map(path.joinpath, writer.checksums)):
            with suppress(OSError):  # the new bundle stands, and the next export tries again
                file.unlink()


def _sync_folders(path: Path) -> None:
    for folder in (*EXPORTED_FOLDERS, ""):
        if (path / folder).is_dir():
            files.sync_folder(path / folder)
