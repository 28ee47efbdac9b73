"""The bundle: a folder with a JSON manifest and files named by their content. The only link from export to device."""

from __future__ import annotations

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edgerun import files, serial
from edgerun.errors import BundleError
from edgerun.plan import Array, Plan, Tensor

FORMAT = "edgerun-bundle"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
STAGE_FOLDER = "stages"
WEIGHT_FOLDER = "stages/weights"  # ONNX readers refuse external data outside the model's own folder
REFERENCE_FOLDER = "references"

_FILE_NAME = re.compile(rf"({STAGE_FOLDER}|{WEIGHT_FOLDER}|{REFERENCE_FOLDER})/\w[\w.-]*")
_REMEDY = "copy the bundle again or export it again"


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
        return np.fromfile(self.file(name), tensor.dtype).reshape(tensor.shape)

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
    """Read a bundle's manifest and check every file against it."""
    path = Path(path)
    envelope = _read_envelope(path)
    manifest = _checked_manifest(path, envelope)
    for name, checksum in manifest.checksums.items():
        try:
            intact = files.file_sha256(path / name) == checksum
        except OSError as error:
            raise BundleError(f"{path} is incomplete: {name}: {error.strerror}; {_REMEDY}") from error
        if not intact:
            raise BundleError(f"{path} is damaged: {name} fails its checksum (truncated or altered); {_REMEDY}")
    return Bundle(path.absolute(), manifest, _content_sha256(envelope["content"]["plan"]))


def _read_envelope(path: Path) -> dict[str, Any]:
    if not (path / MANIFEST).is_file():
        raise BundleError(f"{path} is not a bundle: " + (f"it has no {MANIFEST}" if path.exists() else "no such path"))
    try:
        envelope = json.loads((path / MANIFEST).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BundleError(f"{path} is damaged or not a bundle: {MANIFEST}: {error}; {_REMEDY}") from error
    if not isinstance(envelope, dict) or envelope.get("format") != FORMAT:
        raise BundleError(f"{path} is not a bundle: its {MANIFEST} is not edgerun's")
    return envelope


def _checked_manifest(path: Path, envelope: dict[str, Any]) -> Manifest:
    if envelope.get("version") != FORMAT_VERSION:
        raise BundleError(
            f"{path} has format version {envelope.get('version')!r}, and this edgerun reads version "
            f"{FORMAT_VERSION}; upgrade edgerun"
        )
    if envelope.get("sha256") != _content_sha256(envelope.get("content")):
        raise BundleError(f"{path} is damaged: {MANIFEST} fails its checksum (it was altered); {_REMEDY}")
    try:
        manifest = serial.from_json(Manifest, envelope["content"])
    except TypeError as error:
        raise BundleError(f"{path} is damaged: {MANIFEST}: {error}; {_REMEDY}") from error
    for name in manifest.checksums:
        if not _FILE_NAME.fullmatch(name):
            raise BundleError(f"{path} is damaged: {name!r} is not a path inside a bundle; {_REMEDY}")
    return manifest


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
        content = serial.to_json(Manifest(plan, examples, references, self.checksums))
        envelope = {"format": FORMAT, "version": FORMAT_VERSION, "sha256": _content_sha256(content), "content": content}
        files.write_atomically(self.folder / MANIFEST, json.dumps(envelope, indent=1).encode())

    def _add(self, pattern: str, data: bytes | memoryview) -> str:
        checksum = files.sha256(data)
        name = pattern.format(checksum)
        if name not in self.checksums:
            files.write_atomically(self.folder / name, data)
            self.checksums[name] = checksum
        return name


@contextmanager
def writing_bundle(path: str | os.PathLike[str]) -> Iterator[BundleWriter]:
    """Create or replace a bundle. At every moment `path` holds the old bundle or the new one, whole."""
    path = Path(path).resolve()
    writer = BundleWriter(files.temporary_beside(path))
    try:
        _is_replaceable_bundle(path)
        writer.folder.mkdir(parents=True)
        yield writer
        if _is_replaceable_bundle(path):
            _replace_contents(path, writer)
        else:
            writer.folder.rename(path)
    except OSError as error:
        raise BundleError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(writer.folder, ignore_errors=True)


def _is_replaceable_bundle(path: Path) -> bool:
    """False where there is nothing to replace. Anything that is not a bundle is refused."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return False
    try:
        _read_envelope(path)
    except BundleError as error:
        raise BundleError(f"{path} exists and is not a bundle; choose another path, or remove it first") from error
    return True


def _replace_contents(path: Path, writer: BundleWriter) -> None:
    """New files go in beside the old, then the manifest changes. Built engines and the user's own files stay."""
    try:
        old_names = set(_checked_manifest(path, _read_envelope(path)).checksums)
    except BundleError:
        old_names = set()
    for name in [*writer.checksums, MANIFEST]:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (writer.folder / name).replace(path / name)
    for name in old_names - set(writer.checksums):
        (path / name).unlink(missing_ok=True)
