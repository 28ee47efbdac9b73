"""Which part of the package may import which. Imports inside functions count too."""

import ast
import sys
from functools import cache

import pytest
from helpers import ROOT

PACKAGE = ROOT / "edgerun"
# A part imports only from its own level and those before it. The first holds the modules that are in no folder.
LEVELS = [
    {"nn", "devices", "power"},
    {"backends"},
    {"references"},
    {"compiler", "runtime"},
    {"bench", "capi", "models"},
    {"cli"},
]
APART = [
    ("runtime", "compiler"),
    ("runtime", "nn"),
    ("bench", "compiler"),
    ("capi", "compiler"),
    ("compiler", "runtime"),
]
# What a base install lacks, and the only files that may import it.
EXTRAS = {
    "torch": ("nn/", "compiler/", "models/", "backends/torch_", "cli/families/"),
    "transformers": ("models/", "compiler/translations"),
    "onnxscript": ("compiler/",),
    "onnx": ("compiler/", "runtime/self_test"),
    "onnx_ir": ("compiler/", "backends/torch_", "backends/stage_model", "backends/tensor_rt"),
    "cuda": ("devices/",),
}
FILES = sorted(
    str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or "__" not in path.name
)


@cache
def imports(file):
    found = []
    for node in ast.walk(ast.parse((PACKAGE / file).read_text())):
        if isinstance(node, ast.Import):
            found += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            found += [[*node.module.split("."), alias.name] for alias in node.names]
    return found


def level(part):
    return next((position for position, parts in enumerate(LEVELS) if part in parts), -1)


def test_parts_import_only_downwards():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} <= set().union(*LEVELS)
    for file in FILES:
        part = file.split("/")[0].removesuffix(".py")
        for other in {path[1] for path in imports(file) if path[0] == "edgerun" and len(path) > 1}:
            assert level(other) <= level(part) and (part, other) not in APART, f"{file} imports {other}"


@pytest.mark.parametrize("library", EXTRAS)
def test_optional_libraries_stay_where_they_belong(library):
    users = [file for file in FILES if any(path[0] == library for path in imports(file))]
    assert users and [file for file in users if not file.startswith(EXTRAS[library])] == []


def test_the_package_needs_nothing_else_of_the_checkout():
    outside = {path[0] for file in FILES for path in imports(file)} - set(sys.stdlib_module_names)
    assert not outside & {"benchmarks", "examples", "export", "tests"}


def test_no_model_imports_another():
    families = {"swan", "vla", "simo"}
    for file in FILES:
        used = {path[2] for path in imports(file) if path[:2] == ["edgerun", "models"] and len(path) > 2} & families
        assert used <= {part.removesuffix(".py") for part in file.split("/")}, file
