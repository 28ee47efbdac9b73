"""The bundle: a folder with a JSON manifest and files named by their content. The only link from export to device."""

from __future__ import annotations

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from edgerun import bundle_check, files, serial
from edgerun.errors import BundleError
from edgerun.plan import Array, Plan, Tensor
from edgerun.plan_check import MAX_NESTING, MAX_STEPS, check_step_count, require

FORMAT = "edgerun-bundle"
FORMAT_VERSION = 1
MANIFEST = "manifest.json"
STAGE_FOLDER = "stages"
WEIGHT_FOLDER = "stages/weights"  # ONNX readers refuse external data outside the model's own folder
REFERENCE_FOLDER = "references"
ENGINE_FOLDER = "engines"
CALIBRATION_FOLDER = "calibrations"
MAX_MANIFEST_BYTES = 128 << 20

_THREADED_BYTES = 1 << 20
EXPORTED_FOLDERS = (STAGE_FOLDER, WEIGHT_FOLDER, REFERENCE_FOLDER)
_FOLDERS = (*EXPORTED_FOLDERS, ENGINE_FOLDER, CALIBRATION_FOLDER)
_FILE_NAME = re.compile(rf"({'|'.join(EXPORTED_FOLDERS)})/\w[\w.-]*")
_STEP = re.compile(rb'"type": ?"(?:Run|Copy|If|While)"')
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
    envelope = read_envelope(path)
    if envelope.get("version") != FORMAT_VERSION:
        raise BundleError(
            f"{path} has format version {envelope.get('version')!r:.40}, and this edgerun reads version "
            f"{FORMAT_VERSION}; upgrade edgerun"
        )
    try:
        manifest, sizes = _read_manifest(envelope), bundle_check.file_sizes(path, _FOLDERS)
        bundle_check.check_manifest(manifest, sizes)
        _check_checksums(path, manifest.checksums, sizes)
        bundle_check.check_stage_files(path, manifest.plan, manifest.checksums)
    except ValueError as error:
        raise BundleError(f"{path} is damaged: {error}; {_REMEDY}") from error
    except OSError as error:
        raise BundleError(f"cannot read {error.filename or path}: {error.strerror}") from error
    return Bundle(path.absolute(), manifest, content_sha256(envelope["content"]["plan"]))


def read_envelope(path: Path) -> dict[str, Any]:
    file = path / MANIFEST
    try:
        if not file.is_file():
            cause = (
                f"it has no {MANIFEST}" if path.is_dir() else "it is not a folder" if path.exists() else "no such path"
            )
            raise BundleError(f"{path} is not a bundle: {cause}")
        bundle_check.refuse_link(path, MANIFEST)
        text = files.read_bytes(file, MAX_MANIFEST_BYTES)
        # Counted in the text as well, since parsing takes ten times its memory.
        check_step_count(sum(1 for _ in islice(_STEP.finditer(text), MAX_STEPS + 1)))
        envelope = json.loads(text)
    except OSError as error:
        raise BundleError(f"cannot read {file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        cause = _TOO_DEEP if isinstance(error, RecursionError) else str(error)
        raise BundleError(f"{path} is damaged or not a bundle: {MANIFEST}: {cause}; {_REMEDY}") from error
    if not isinstance(envelope, dict) or envelope.get("format") != FORMAT:
        raise BundleError(f"{path} is not a bundle: its {MANIFEST} is not edgerun's")
    return envelope


def _read_manifest(envelope: dict[str, Any]) -> Manifest:
    try:
        content = envelope.get("content")
        require(envelope.get("sha256") == content_sha256(content), f"{MANIFEST} fails its checksum (it was altered)")
        manifest = serial.from_json(Manifest, content)
    except (TypeError, RecursionError) as error:
        raise ValueError(f"{MANIFEST}: {_TOO_DEEP if isinstance(error, RecursionError) else error}") from error
    for name in manifest.checksums:
        require(_FILE_NAME.fullmatch(name), f"{name!r} is not a path inside a bundle")
    return manifest


def _check_checksums(path: Path, checksums: dict[str, str], sizes: dict[str, int]) -> None:
    # Hashing a large model's weights is most of the time to open it, and needs no GIL.
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        large = {
            name: pool.submit(files.file_sha256, path / name) for name in checksums if sizes[name] >= _THREADED_BYTES
        }
        for name, checksum in checksums.items():
            found = large[name].result() if name in large else files.file_sha256(path / name)
            require(found == checksum, f"{name} fails its checksum (truncated or altered)")
    finally:
        pool.shutdown(cancel_futures=True)


def content_sha256(content: Any) -> str:
    return files.sha256(json.dumps(content, separators=(",", ":")).encode())
