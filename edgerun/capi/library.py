"""Builds libedgerun.so for this installation, with its header, its pkg-config file and its CMake package.

The library records where the interpreter is, which no wheel can know. So it is compiled where it is installed.
"""

import os
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path
from string import Template

from edgerun import __version__, files
from edgerun.errors import EngineError, InputError

_HERE = Path(__file__).parent
_HEADER = _HERE / "include" / "edgerun.h"
_PACKAGE_ROOT = _HERE.parent.parent
_NAME = "libedgerun.so"
# nodelete: the interpreter and each thread's clean-up keep pointers into the library.
_FLAGS = ("-std=gnu11", "-D_GNU_SOURCE=1", "-O2", "-fPIC", "-shared", "-fvisibility=hidden", "-Wl,-z,nodelete")
_RESERVED_IN_PATHS = ":;,$#\"'\\\n"  # by run paths, the linker's options, pkg-config or CMake


@dataclass(frozen=True)
class Library:
    prefix: Path

    @property
    def path(self) -> Path:
        return self.prefix / "lib" / _NAME

    @property
    def include_dir(self) -> Path:
        return self.prefix / "include"

    @property
    def pkgconfig_dir(self) -> Path:
        return self.prefix / "lib" / "pkgconfig"

    @property
    def cmake_dir(self) -> Path:
        return self.prefix / "lib" / "cmake" / "edgerun"

    @property
    def cflags(self) -> list[str]:
        return [f"-I{self.include_dir}"]

    @property
    def libs(self) -> list[str]:
        return [f"-L{self.path.parent}", f"-Wl,-rpath,{self.path.parent}", "-ledgerun"]


def default_library() -> Library:
    """Inside the environment that holds edgerun."""
    for_user = Path(site.getusersitepackages()) == _PACKAGE_ROOT
    return Library(Path(site.getuserbase() if for_user else sysconfig.get_path("data")) / "lib" / "edgerun")


def source_digest() -> str:
    """The shim and the bridge agree on their structs only if they come from the same sources."""
    return files.sha256(b"".join(path.read_bytes() for path in [_HEADER, *sorted(_HERE.glob("shim/*.[ch]"))]))


def build_library(prefix: Path | None = None) -> Library:
    """Compiles only if the library is missing or out of date. `CC` and `CFLAGS` are honoured when it does."""
    library = Library(prefix.absolute()) if prefix else default_library()
    if reserved := set(str(library.prefix)).intersection(_RESERVED_IN_PATHS):
        raise InputError(f"build tools cannot use the {min(reserved)!r} in {library.prefix}; give another --prefix")
    if not is_current(library):
        contents = {library.path: _compile(), **_companions(library)}
        try:
            for path, data in contents.items():
                files.write_atomically(path, data)
        except OSError as error:
            raise InputError(f"cannot write to {library.prefix}: {error.strerror}; give another --prefix") from error
    return library


def is_current(library: Library) -> bool:
    companions = _companions(library).items()
    return library.path.is_file() and all(path.is_file() and path.read_bytes() == data for path, data in companions)


def toolchain() -> str:
    """What the library would be built with. Raises EngineError, with the remedy, if something is missing."""
    return f"{shlex.join(_compiler())}, {_libpython()} and {_python_headers()}"


def _libpython() -> Path:
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    folder = Path(sysconfig.get_config_var("LIBDIR"))
    for path in (folder / name, folder / (sysconfig.get_config_var("MULTIARCH") or "") / name):
        if path.is_file():
            return path
    if sysconfig.get_config_var("Py_ENABLE_SHARED"):
        raise EngineError(f"{name} is not in {folder}; run `sudo apt install python{_python_version()}-dev`")
    raise EngineError(
        f"{sys.executable} is a static Python, with no {name} for a C program to load; "
        "install edgerun in the system's Python, or in one built with --enable-shared"
    )


def _executable() -> Path:
    """One name for `python`, `python3` and `python3.N`, so that changing between them rebuilds nothing."""
    versioned = Path(sys.executable).with_name(f"python{_python_version()}")
    return versioned if versioned.exists() else Path(sys.executable)


def _python_version() -> str:
    return sysconfig.get_python_version()


def _python_headers() -> Path:
    folder = Path(sysconfig.get_config_var("INCLUDEPY"))
    if not (folder / "Python.h").is_file():
        raise EngineError(f"Python.h is not in {folder}; run `sudo apt install python{_python_version()}-dev`")
    return folder


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise InputError(f"cannot read the variable {variable}: {error}") from error


def _compiler() -> list[str]:
    command = _words("CC") or ["cc"]
    if not shutil.which(command[0]):
        raise EngineError(
            f"the C library needs a C compiler, and there is no '{command[0]}'; run `sudo apt install gcc`"
        )
    return command


def _installation_header() -> str:
    texts = {
        "VERSION": __version__,
        "SOURCE_DIGEST": source_digest(),
        "PYTHON": _python_version(),
        "EXECUTABLE": str(_executable()),
        "LIBPYTHON": str(_libpython()),
        "PACKAGE_ROOT": str(_PACKAGE_ROOT),
    }
    # In octal, so that no path can be read as C.
    literals = {
        name: '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"' for name, text in texts.items()
    }
    literals["USER_SITE"] = str(int(bool(site.ENABLE_USER_SITE)))
    return "".join(f"#define INSTALLED_{name} {literal}\n" for name, literal in literals.items())


def _compile() -> bytes:
    with tempfile.TemporaryDirectory(prefix="edgerun-") as folder:
        output = Path(folder) / _NAME
        output.with_name("installation.h").write_text(_installation_header(), encoding="ascii")
        includes = [f"-I{path}" for path in (folder, _HEADER.parent, _python_headers())]
        sources = map(str, sorted(_HERE.glob("shim/*.c")))
        linking = [f"-Wl,-soname,{_NAME}", "-ldl", "-pthread", "-o", str(output)]
        command = [*_compiler(), *_FLAGS, *_words("CFLAGS"), *includes, *sources, *linking]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise EngineError(f"{command[0]} cannot compile the C library:\n{result.stderr.strip()}")
        return output.read_bytes()


def _companions(library: Library) -> dict[Path, bytes]:
    """Every file but the library. The last records what it was built from."""
    folders = {".pc": library.pkgconfig_dir, ".cmake": library.cmake_dir}
    values = {"edgerun_version": __version__, "edgerun_prefix": library.prefix}
    filled = {
        folders[path.suffix] / path.name: os.fsencode(Template(path.read_text("utf-8")).safe_substitute(values))
        for path in sorted((_HERE / "templates").glob("edgerun*"))
    }
    stamp = library.path.with_name(f".{_NAME}.source")
    return {library.include_dir / _HEADER.name: _HEADER.read_bytes(), **filled, stamp: _installation_header().encode()}
