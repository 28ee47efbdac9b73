"""Stops at every step that changes the disk: to fail it, or to keep what a kill at that moment would leave."""

import errno
import itertools
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest


class _HalfWriter:
    def __init__(self, file, step):
        self._file, self._step = file, step

    def write(self, data):
        data = bytes(data)
        self._file.write(data[: len(data) // 2])
        self._file.flush()
        self._step()
        self._file.write(data[len(data) // 2 :])
        return len(data)

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._file.close()


@contextmanager
def before_each_disk_step(step, *, removals=False):
    def preceded(function):
        def call(*arguments, **options):
            step()
            return function(*arguments, **options)

        return call

    def opening(path, mode="r", *arguments, open_path=Path.open, **options):
        file = open_path(path, mode, *arguments, **options)
        return _HalfWriter(file, step) if mode == "wb" else file

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "mkdir", "touch", *["unlink"] * removals):
            patch.setattr(Path, name, preceded(getattr(Path, name)))
        patch.setattr(os, "fsync", preceded(lambda descriptor: None))
        patch.setattr(Path, "open", opening)
        yield


def after_each_kill(work, folder, store):
    """Runs `work` once, and returns a copy of `folder` for each different state that it went through."""
    copies = {}

    def keep():
        state = frozenset((path, path.is_file() and path.stat().st_size) for path in folder.rglob("*"))
        if state not in copies:
            copies[state] = shutil.copytree(folder, store / str(len(copies)))

    with before_each_disk_step(keep, removals=True):
        work()
    return list(copies.values())


def with_each_full_disk(work):
    """Yields what `work` raises when the disk is full from its first step on, then from its second, and so on."""
    for allowed in itertools.count():
        steps = itertools.count()

        def fill(steps=steps, allowed=allowed):
            if next(steps) >= allowed:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        try:
            with before_each_disk_step(fill):
                work()
        except Exception as error:
            yield error
        else:
            return


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def leftovers(folder):
    return list(folder.rglob("*.partial"))
