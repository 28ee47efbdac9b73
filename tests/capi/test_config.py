"""Building the library, and what a user is told when that cannot be done."""

import json
import subprocess
import sys
import sysconfig

import pytest
from helpers import command

from edgerun.capi import library as building
from edgerun.errors import EngineError, InputError


def test_a_current_library_needs_no_compiler(library, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    printed = json.loads(command("-m", "edgerun", "config", "--prefix", library.prefix, "--json").stdout)
    assert printed["library"] == str(library.path) and printed["libs"] == library.libs
    assert command("-m", "edgerun", "config", "--prefix", library.prefix, "--cmake-dir").stdout[:-1] == str(
        library.cmake_dir
    )


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    result = command("-m", "edgerun", "config", "--libs", "--prefix", tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "needs a C compiler" in result.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"LIBDIR": "/nowhere", "Py_ENABLE_SHARED": 0}, "is a static Python"),
        ({"LIBDIR": "/nowhere", "Py_ENABLE_SHARED": 1}, "libpython3.* is not in /nowhere.*apt install"),
        ({"INCLUDEPY": "/nowhere"}, "Python.h is not in /nowhere.*apt install"),
    ],
)
def test_an_unfit_python_is_refused(settings, message, tmp_path, monkeypatch):
    for name, value in settings.items():
        monkeypatch.setitem(sysconfig.get_config_vars(), name, value)
    with pytest.raises(EngineError, match=message):
        building.build_library(tmp_path)


def test_a_prefix_that_would_break_the_flags_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot use the ','"):
        building.build_library(tmp_path / "a,b")


def test_a_failed_rebuild_keeps_the_old_library(tmp_path, monkeypatch):
    library = building.build_library(tmp_path)
    before = library.path.read_bytes()
    monkeypatch.setattr(building, "source_digest", lambda: "upgraded")
    monkeypatch.setenv("CFLAGS", "--no-such-flag")
    with pytest.raises(EngineError, match="no-such-flag"):
        building.build_library(tmp_path)
    assert library.path.read_bytes() == before and not building.is_current(library)


@pytest.mark.parametrize(("fault", "message"), [("upgraded", "built for another version"), ("removed", "is gone")])
def test_a_program_is_told_when_the_installation_changed(
    fault, message, compile_program, run_program, bundle, tmp_path, monkeypatch
):
    if fault == "upgraded":
        monkeypatch.setattr(building, "source_digest", lambda: "older")
    else:
        monkeypatch.setattr(sys, "executable", str(tmp_path / 'a "quoted" \\ python'))
    result = run_program(compile_program("examples/minimal.c", library=building.build_library(tmp_path)), bundle)
    assert result.returncode == 2 and result.stderr.count(b"\n") == 1
    assert message in result.stderr.decode() and b"run `edgerun config`" in result.stderr


def test_the_library_exports_the_header_and_nothing_else(library):
    listed = subprocess.run(["nm", "-DP", library.path], capture_output=True, text=True).stdout
    symbols = {line.split()[0].partition("@")[0]: line.split()[1] for line in listed.splitlines()}
    header = (library.include_dir / "edgerun.h").read_text()
    exported = [name for name, kind in symbols.items() if kind == "T"]
    assert len(exported) == header.count("\nEDGERUN_API") and all(f"{name}(" in header for name in exported)
    assert not symbols.keys() & {"exit", "_exit", "abort", "setlocale", "printf", "fprintf", "puts"}
    assert not [name for name in symbols if "Py" in name], "the interpreter is looked up, never linked"
