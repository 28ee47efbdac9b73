"""The bundle: a folder with a JSON manifest and files named by their content. The only link from export to device."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgerun import bundle_check, files, serial
from edgerun.errors import BundleError, ExportError
from edgerun.plan import Array, Plan, Tensor
from edgerun.plan_check import MAX_NESTING, require

FORMAT = "edgerun-bundle"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
STAGE_FOLDER = "stages"
WEIGHT_FOLDER = "stages/weights"  # ONNX readers refuse external data outside the model's own folder
REFERENCE_FOLDER = "references"
ENGINE_FOLDER = "engines"
CALIBRATION_FOLDER = "calibrations"
MAX_MANIFEST_BYTES = 128 << 20

_EXPORTED_FOLDERS = (STAGE_FOLDER, WEIGHT_FOLDER, REFERENCE_FOLDER)
_FOLDERS = (*_EXPORTED_FOLDERS, ENGINE_FOLDER, CALIBRATION_FOLDER)
_NAMED_BY_CONTENT = re.compile(r".*-[0-9a-f]{12}\.onnx|[0-9a-f]{32}\.bin")
_FILE_NAME = re.compile(rf"({'|'.join(_EXPORTED_FOLDERS)})/\w[\w.-]*")
_REMEDY = "copy the bundle again or export it again"
_TOO_DEEP = f"it nests past the limit of {MAX_NESTING} levels"


@dataclass(frozen=True)
class Example:
    """One frame as export ran it, in FP32 on the CPU."""

    inputs: dict[str, str]  # every input of the plan -> file
    outputs: dict[str, str]
    route: dict[str, int]
    failure: str | None


@dataclass(frozen=True)
class Manifest:
    plan: Plan
    examples: tuple[Example, ...]
    stage_references: dict[str, tuple[str, ...]]  # digest of a stage and its inputs -> its outputs' files
    checksums: dict[str, str]  # file -> SHA-256


@dataclass(frozen=True)
class Bundle:
    path: Path
    manifest: Manifest
    plan_sha256: str  # of the plan as it is stored, so that it does not change when the format grows

    @property
    def plan(self) -> Plan:
        return self.manifest.plan

    def file(self, name: str) -> Path:
        if name not in self.manifest.checksums:
            raise BundleError(f"{self.path} refers to {name!r}, which is not one of its files; {_REMEDY}")
        return self.path / name

    def array(self, name: str, tensor: Tensor) -> Array:
        try:
            return np.fromfile(self.file(name), tensor.dtype).reshape(tensor.shape)
        except (OSError, ValueError) as error:
            raise BundleError(f"{self.path} has changed since it was opened: {name}: {error}") from error

    def example_inputs(self, example: Example) -> dict[str, Array]:
        plan = self.plan
        return {name: self.array(file, plan.tensors[plan.inputs[name]]) for name, file in example.inputs.items()}

    def given_inputs(self, example: Example) -> dict[str, Array]:
        """An example as a caller would pass it to `run`."""
        arrays, counts = self.example_inputs(example), self.plan.row_counts
        return {
            name: arrays[name][: arrays[counts[name]].item()] if name in counts else arrays[name]
            for name in self.plan.given_inputs
        }


def open_bundle(path: str | os.PathLike[str]) -> Bundle:
    """Read a bundle's manifest, and check the plan and every file against it."""
    path = Path(path)
    envelope = _read_envelope(path)
    if envelope.get("version") != FORMAT_VERSION:
        raise BundleError(
            f"{path} has format version {envelope.get('version')!r:.40}, and this edgerun reads version "
            f"{FORMAT_VERSION}; upgrade edgerun"
        )
    try:
        manifest = _read_manifest(envelope)
        bundle_check.check_manifest(manifest, bundle_check.file_sizes(path, _FOLDERS))
        _check_checksums(path, manifest.checksums)
        bundle_check.check_stage_files(path, manifest.plan, manifest.checksums)
    except ValueError as error:
        raise BundleError(f"{path} is damaged: {error}; {_REMEDY}") from error
    except OSError as error:
        raise BundleError(f"cannot read {error.filename or path}: {error.strerror}") from error
    return Bundle(path.absolute(), manifest, _content_sha256(envelope["content"]["plan"]))


def _read_envelope(path: Path) -> dict[str, Any]:
    file = path / MANIFEST
    try:
        if not file.is_file():
            raise BundleError(
                f"{path} is not a bundle: " + (f"it has no {MANIFEST}" if path.exists() else "no such path")
            )
        bundle_check.refuse_link(path, MANIFEST)
        envelope = json.loads(files.read_bytes(file, MAX_MANIFEST_BYTES))
    except OSError as error:
        raise BundleError(f"cannot read {file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        cause = _TOO_DEEP if isinstance(error, RecursionError) else error
        raise BundleError(f"{path} is damaged or not a bundle: {MANIFEST}: {cause}; {_REMEDY}") from error
    if not isinstance(envelope, dict) or envelope.get("format") != FORMAT:
        raise BundleError(f"{path} is not a bundle: its {MANIFEST} is not edgerun's")
    return envelope


def _read_manifest(envelope: dict[str, Any]) -> Manifest:
    try:
        content = envelope.get("content")
        require(envelope.get("sha256") == _content_sha256(content), f"{MANIFEST} fails its checksum (it was altered)")
        manifest = serial.from_json(Manifest, content)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"{MANIFEST}: {_TOO_DEEP if isinstance(error, RecursionError) else error}") from error
    for name in manifest.checksums:
        require(_FILE_NAME.fullmatch(name), f"{name!r} is not a path inside a bundle")
    return manifest


def _check_checksums(path: Path, checksums: dict[str, str]) -> None:
    # Hashing a large model's weights is most of the time to open it, and needs no GIL.
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        for name, found in zip(checksums, pool.map(files.file_sha256, map(path.joinpath, checksums)), strict=True):
            require(found == checksums[name], f"{name} fails its checksum (truncated or altered)")
    finally:
        pool.shutdown(cancel_futures=True)


def _content_sha256(content: Any) -> str:
    return files.sha256(json.dumps(content, separators=(",", ":")).encode())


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
            bundle_check.check_manifest(manifest, bundle_check.file_sizes(self.folder, _FOLDERS))
            bundle_check.check_stage_files(self.folder, plan, self.checksums)
            content = serial.to_json(manifest)
            header = {"format": FORMAT, "version": FORMAT_VERSION, "sha256": _content_sha256(content)}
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
    """Create or replace a bundle. At every moment `path` holds the old bundle or the new one, whole."""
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
            _read_envelope(path)
        bundle_check.file_sizes(path, _EXPORTED_FOLDERS)
    except (BundleError, ValueError) as error:
        raise BundleError(f"{path} exists and is not a bundle; choose another path, or remove it first") from error
    return True


def _holds_only_leftovers(path: Path) -> bool:
    ours = {*(path / folder for folder in _EXPORTED_FOLDERS), *_exported_files(path)}
    entries = (entry for folder in ("", *_EXPORTED_FOLDERS) for entry in (path / folder).glob("*"))
    return all(entry in ours or files.TEMPORARY_NAME.fullmatch(entry.name) for entry in entries)


def _exported_files(path: Path) -> set[Path]:
    found = (file for folder in _EXPORTED_FOLDERS for file in (path / folder).glob("*"))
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
    for folder in (*_EXPORTED_FOLDERS, ""):
        if (path / folder).is_dir():
            files.sync_folder(path / folder)
