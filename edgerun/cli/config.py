"""`edgerun config`"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from edgerun.cli.common import JsonOption, print_json


def config(
    cflags: Annotated[bool, typer.Option("--cflags", help="Print the compiler's flags.")] = False,
    libs: Annotated[bool, typer.Option("--libs", help="Print the linker's flags, with the run path.")] = False,
    library: Annotated[bool, typer.Option("--library", help="Print the path of libedgerun.so.")] = False,
    pkgconfig_dir: Annotated[bool, typer.Option("--pkgconfig-dir", help="Print a value for PKG_CONFIG_PATH.")] = False,
    cmake_dir: Annotated[bool, typer.Option("--cmake-dir", help="Print a value for CMake's edgerun_DIR.")] = False,
    prefix: Annotated[
        Path | None, typer.Option(help="The folder for lib/ and include/; by default, in edgerun's environment.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Print what a C or C++ program needs to use edgerun. The first call compiles the library."""
    from edgerun.capi.library import build_library

    built = build_library(prefix)
    flags = {"cflags": built.cflags, "libs": built.libs}
    paths = {"library": built.path, "pkgconfig_dir": built.pkgconfig_dir, "cmake_dir": built.cmake_dir}
    if as_json:
        print_json({**flags, **paths})
        return
    asked_flags = built.cflags * cflags + built.libs * libs
    lines = [shlex.join(asked_flags)] if asked_flags else []
    lines += [
        str(path) for path, asked in zip(paths.values(), (library, pkgconfig_dir, cmake_dir), strict=True) if asked
    ]
    everything = {**{name: shlex.join(words) for name, words in flags.items()}, **paths}
    print("\n".join(lines or [f"{name}: {value}" for name, value in everything.items()]))
