"""The manual's links lead somewhere, its commands exist, and its examples run."""

import re
import shlex
import shutil
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import typer
from helpers import ROOT, floats

import edgerun
from edgerun import cli
from edgerun.nn import gated
from edgerun.power import Sample

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"


def blocks(page, languages):
    return re.findall(rf"^```(?:{languages})\n(.*?)^```", page.read_text(), re.S | re.M)


def commands(page):
    lines = "".join(blocks(page, "sh|bash|console")).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line.removeprefix("$ "), comments=True))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_and_option_exists(page):
    verbs = typer.main.get_command(cli.app).commands
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    quoted = [text.split() for text in re.findall(r"`((?:edgerun|make|python) [^`]+)`", page.read_text())]
    for program, *words in commands(page) + quoted:
        if program == "edgerun" and not words[0].startswith("-"):
            known = {name for option in verbs[words[0]].params for name in option.opts + option.secondary_opts}
            assert set(re.findall(r"(?<!\S)--?[a-z][\w-]*", " ".join(words))) <= known, words
        elif program == "make":
            assert words[0] in targets
        elif program == "python" and (script := re.match(r"-m (benchmarks\S+)|(\S+)\.py", " ".join(words))):
            path = ROOT / (script[2] or script[1].replace(".", "/"))
            assert path.is_dir() or path.with_suffix(".py").is_file(), words


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def forward(self, image, budget):
        return gated(budget > 4, self.layer, image, name="layer", optional=True)


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    edgerun.export(Classifier(), folder / "m.edgerun", {"image": floats(8, 8)}, budgets=[4, 8, 16])
    for name in ("model", "swan"):
        shutil.copytree(folder / "m.edgerun", folder / f"{name}.edgerun")
    (folder / "frames").mkdir()
    np.savez(folder / "frames/0.npz", image=floats(8, 8))
    return folder


@pytest.fixture
def as_reader(readers_files, tmp_path, monkeypatch):
    """A small model stands for the reader's own, under the names that the pages give it."""
    monkeypatch.chdir(shutil.copytree(readers_files, tmp_path / "reader"))
    sensor = SimpleNamespace(name="double", read=lambda: Sample(20.0, 50.0, mode="MODE_50W"), close=lambda: None)
    monkeypatch.setattr("edgerun.runtime.steering.open_sensor", lambda *names, **options: sensor)
    model, inputs = Classifier(), {"image": floats(8, 8)}
    edgerun.calibrate("swan.edgerun", [inputs], rate_hz=100, seconds_per_budget=0, precision="fp16")
    return {
        "edgerun": edgerun,
        "model": model,
        "layer": model.layer,
        "when": torch.tensor(True),
        "hidden": torch.ones(8),
        "image": inputs["image"],
        "inputs": inputs,
        "frames": [inputs],
        "capture_time_ns": time.monotonic_ns(),
        "sensors": lambda: [(inputs, time.monotonic_ns())],
    }


# The pages of the built-in models need those models, and are run by their own tests.
GENERAL_PAGES = [page for page in PAGES if page.stem not in ("swan", "vla", "simo")]


@pytest.mark.parametrize(
    "page", [page for page in GENERAL_PAGES if blocks(page, "python|py")], ids=lambda page: page.name
)
def test_python_examples_run_as_printed(page, as_reader):
    names = {"__name__": "example", **as_reader}
    for example in blocks(page, "python|py"):
        exec(example, names)
    assert "frame" in names or "run" in names


def test_commands_on_the_readers_bundle_run(as_reader, monkeypatch):
    shorter = {"bench": ["--iterations", "3", "--warmup-ms", "0"], "calibrate": ["--seconds", "0"]}
    found = [words for page in PAGES for words in commands(page) if words[0] == "edgerun"]
    found = [words for words in found if words[2:3] in (["m.edgerun"], ["model.edgerun"])]
    assert {"bench", "calibrate", "run"} <= {words[1] for words in found}
    for words in found:
        # A busy machine may miss a deadline, which is no fault of the page.
        leniency = ["--max-misses", "3"] if "--deadline-ms" in words and words[1] == "bench" else []
        monkeypatch.setattr(sys, "argv", [*words, *shorter.get(words[1], []), *leniency])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert not ended.value.code, words
