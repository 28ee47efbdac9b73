"""Checksums, safe names, reads with a limit, and writes that never leave half a file."""

import errno
import fcntl
import hashlib
import io
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from edgerun.errors import InputError

MAX_SETTINGS_BYTES = 1 << 20
TEMPORARY_NAME = re.compile(r"\.(.*)\.[0-9a-f]{12}\.partial", re.DOTALL)
_CHUNK_BYTES = 1 << 20


def sha256(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def safe_name(name: str) -> str:
    """A name from a model, as part of a file name."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name)[-80:].strip("._-") or "stage"


def read_bytes(path: Path, limit_bytes: int) -> bytes:
    """Raises OSError for a file over the limit, without reading it."""
    with path.open("rb") as file:
        size_bytes = os.fstat(file.fileno()).st_size
        # A pipe has no size.
        if size_bytes > limit_bytes or len(data := file.read(size_bytes or limit_bytes + 1)) > limit_bytes:
            raise OSError(errno.EFBIG, f"it is over the limit of {limit_bytes >> 20} MiB")
    return data


def read_text(path: Path, limit_bytes: int = MAX_SETTINGS_BYTES) -> str:
    """A user's text file."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path, limit_bytes)), "utf-8-sig").read()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error


@contextmanager
def _descriptor(path: Path, flags: int = 0) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Other threads and processes that lock this file or folder wait. A kill lets go of it."""
    with _descriptor(path) as descriptor:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def sync_folder(folder: Path) -> None:
    """Makes the folder's renames outlast a power cut."""
    try:
        with _descriptor(folder) as descriptor:
            os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EACCES):  # a file system, or a folder, that does not allow it
            raise


@contextmanager
def temporary_beside(path: Path, create: Callable[[Path], None]) -> Iterator[Path]:
    """A file or folder that is removed afterwards. What a killed writer of `path` left behind is removed first."""
    label = os.fsencode(path.name)[:100].decode(errors="ignore")
    _remove_abandoned(path.parent, label)
    with ExitStack() as held:
        while True:
            temporary = path.with_name(f".{label}.{secrets.token_hex(6)}.partial")
            held.callback(_remove, temporary)
            create(temporary)
            with suppress(FileNotFoundError):
                held.enter_context(locked(temporary))
            # Until it was locked, another writer could take it for abandoned.
            if temporary.exists():
                break
        yield temporary


def _remove_abandoned(folder: Path, label: str) -> None:
    for path in folder.glob(".*.partial"):
        if (found := TEMPORARY_NAME.fullmatch(path.name)) and found[1] == label:
            with suppress(OSError), _descriptor(path, os.O_NOFOLLOW | os.O_NONBLOCK) as descriptor:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """A file that is on disk by the end."""
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    try:
        with temporary_beside(path, Path.touch) as temporary:
            with writing(temporary) as file:
                yield file
            temporary.replace(path)
        sync_folder(path.parent)
    except OSError as error:
        if error.errno and (error.filename is None or str(error.filename).endswith(".partial")):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(data)
