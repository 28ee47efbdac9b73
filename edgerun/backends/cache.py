"""Built engines, kept in the bundle as plain files, each with a JSON note of what it was built from and for."""

import fcntl
import json
import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from edgerun import files
from edgerun.errors import BundleError, EngineError

FOLDER = "engines"
_log = logging.getLogger("edgerun")


class EngineCache:
    def __init__(self, bundle_path: Path, *, strict: bool = False, must_store: bool = False) -> None:
        """`strict` never builds. Without `must_store`, an engine that cannot be saved is used from memory."""
        self.folder = bundle_path / FOLDER
        self.strict = strict
        self.built: dict[str, Path] = {}  # by name
        self.reused: dict[str, Path] = {}
        self._must_store = must_store

    def fetch(
        self, name: str, suffix: str, source: str, target: Mapping[str, str], build: Callable[[], bytes]
    ) -> bytes:
        """What `build` gives for the source with this SHA-256, on this target."""
        path = self.folder / f"{files.safe_name(name)}-{source[:12]}-{fingerprint(target)}{suffix}"
        if path.is_file():
            data = path.read_bytes()
            if files.sha256(data) == _read_note(_note_path(path)).get("sha256"):
                self.reused[name] = path
                return data
            if self.strict:
                raise BundleError(f"{path} is damaged (truncated or altered); run `edgerun build`")
            _log.warning("%s is damaged, and is being built again", path)
        elif self.strict:
            raise EngineError(f"'{name}' {self._why_missing(source, target)}; run `edgerun build` on this device")
        data = build()
        self.built[name] = path
        note = {"source": source, "target": dict(target), "sha256": files.sha256(data)}
        self.store({_note_path(path): json.dumps(note, indent=1).encode(), path: data})
        return data

    def store(self, contents: Mapping[Path, bytes]) -> None:
        try:
            with self._locked():
                for path, data in contents.items():
                    files.write_atomically(path, data)
        except OSError as error:
            if self._must_store:
                raise BundleError(f"cannot write to {self.folder}: {error.strerror}") from error
            _log.warning("cannot write to %s (%s); the next load will build again", self.folder, error.strerror)

    def discard(self, path: Path) -> None:
        if path.exists():
            path.unlink()
            _note_path(path).unlink(missing_ok=True)

    def remove_orphans(self, sources: Collection[str]) -> None:
        """Delete the engines of stages that the bundle no longer has. Those for other devices stay."""
        for note in self.folder.glob("*.engine.json"):
            if _read_note(note).get("source", "") not in {"", *sources}:
                self.discard(note.with_suffix(""))

    def _why_missing(self, source: str, target: Mapping[str, str]) -> str:
        for note in map(_read_note, sorted(self.folder.glob("*.json"))):
            other = note.get("target", {})
            if differing := [key for key in target if note.get("source") == source and other.get(key) != target[key]]:
                there, here = (", ".join(f"{key} {side.get(key)}" for key in differing) for side in (other, target))
                return f"was built for {there}, but this is {here}"
        return "is not built, and strict loading never builds"

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # Two builds at once must not pair one's engine with the other's note.
        self.folder.mkdir(exist_ok=True)
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def fingerprint(target: Mapping[str, str]) -> str:
    return files.sha256(json.dumps(dict(target), sort_keys=True).encode())[:8]


def _note_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _read_note(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}
