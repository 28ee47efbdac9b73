"""Built engines, kept in the bundle as plain files, each with a JSON note of what it was built from and for."""

import json
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from edgerun import files
from edgerun.bundle import ENGINE_FOLDER
from edgerun.errors import BundleError, EngineError

_log = logging.getLogger("edgerun")


class EngineCache:
    def __init__(self, bundle_path: Path, *, strict: bool = False, must_store: bool = False) -> None:
        """`strict` never builds. Without `must_store`, an engine that cannot be saved is used from memory."""
        self.folder = bundle_path / ENGINE_FOLDER
        self.strict = strict
        self.built: dict[str, Path] = {}  # by name
        self.reused: dict[str, Path] = {}
        # Not yet held to the references: just built, built without a GPU, or left by a build that was cut short.
        self.unchecked: dict[str, Path] = {}
        self._must_store = must_store

    def fetch(
        self, name: str, suffix: str, source: str, target: Mapping[str, str], build: Callable[[], bytes]
    ) -> bytes:
        """What `build` gives for the source with this SHA-256, on this target."""
        path = self.folder / f"{files.safe_name(name)}-{source[:12]}-{fingerprint(target)}{suffix}"
        # Looked for first: a note is stored before its engine, so an engine that is there has its own.
        is_stored = path.is_file()
        if is_stored and (data := _read_intact(path)) is not None:
            self.reused[name] = path
            if _read_note(_note_path(path)).get("unchecked"):
                self.unchecked[name] = path
            return data
        if self.strict and is_stored:
            raise BundleError(f"{path} is damaged (truncated or altered); run `edgerun build`")
        if self.strict:
            raise EngineError(f"'{name}' {self._why_missing(source, target)}; run `edgerun build` on this device")
        if is_stored:
            _log.warning("%s is damaged, and is being built again", path)
        data = build()
        self.built[name] = self.unchecked[name] = path
        with self._writing():
            # Two builds of one stage differ. The first to end stays, so that no reader meets half of each.
            if (first := _read_intact(path)) is not None:
                return first
            _write_note(
                path, {"source": source, "target": dict(target), "sha256": files.sha256(data), "unchecked": True}
            )
            files.write_atomically(path, data)
        return data

    def store(self, contents: Mapping[Path, bytes]) -> None:
        with self._writing():
            for path, data in contents.items():
                files.write_atomically(path, data)

    def mark_checked(self) -> None:
        """Where that cannot be written, the next load checks again."""
        with suppress(OSError), files.locked(self.folder):
            for path in self.unchecked.values():
                if (note := _read_note(_note_path(path))).pop("unchecked", False):
                    _write_note(path, note)
        self.unchecked.clear()

    def discard(self, path: Path) -> None:
        with suppress(OSError), files.locked(self.folder):
            path.unlink(missing_ok=True)
            _note_path(path).unlink()

    def remove_orphans(self, sources: Collection[str]) -> None:
        """Delete the engines of stages that the bundle no longer has. Those for other devices stay."""
        kept = {"", *sources}
        for note in self.folder.glob("*.engine.json"):
            if str(_read_note(note).get("source", "")) not in kept:
                self.discard(note.with_suffix(""))

    def _why_missing(self, source: str, target: Mapping[str, str]) -> str:
        for note in map(_read_note, sorted(self.folder.glob("*.json"))):
            other = note.get("target")
            if note.get("source") != source or not isinstance(other, dict):
                continue
            if differing := [key for key in target if other.get(key) != target[key]]:
                there, here = (", ".join(f"{key} {side.get(key)}" for key in differing) for side in (other, target))
                return f"was built for {there}, but this is {here}"
        return "is not built, and strict loading never builds"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with ExitStack() as lock:
            try:
                with suppress(OSError):  # the write that follows meets the same fault
                    self.folder.mkdir(exist_ok=True)
                    lock.enter_context(files.locked(self.folder))
                yield
            except OSError as error:
                if self._must_store:
                    raise BundleError(f"cannot write to {self.folder}: {error.strerror}") from error
                _log.warning("cannot write to %s (%s); the next load will build again", self.folder, error.strerror)


def fingerprint(target: Mapping[str, str]) -> str:
    return files.sha256(json.dumps(dict(target), sort_keys=True).encode())[:8]


def _read_intact(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    return data if files.sha256(data) == _read_note(_note_path(path)).get("sha256") else None


def _note_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _write_note(engine: Path, note: Mapping[str, Any]) -> None:
    files.write_atomically(_note_path(engine), json.dumps(note, indent=1).encode())


def _read_note(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(files.read_bytes(path, files.MAX_SETTINGS_BYTES)))
    except (OSError, TypeError, ValueError, RecursionError):
        return {}
