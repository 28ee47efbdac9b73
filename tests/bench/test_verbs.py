"""The table of verbs."""

import pytest
import typer.main

from benchmarks import performance_page, verbs
from benchmarks.result_files import save_result
from edgerun import cli


def test_every_verb_has_a_row_whose_options_it_takes():
    known = typer.main.get_command(cli.app).commands
    rows = [arguments for arguments in verbs.commands("swan-tiny", slow=True).values() if arguments[0] in known]
    assert {verb for verb, *_ in rows} >= known.keys() - {"config"}
    for verb, *arguments in rows:
        assert not known[verb].make_context(verb, arguments).args


def test_a_verb_that_fails_gives_no_figure(tmp_path):
    with pytest.raises(SystemExit, match=r"(?s)is not a bundle.*exited with 2"):
        verbs.python(["-m", "edgerun", "inspect", "absent.edgerun"], tmp_path)


def test_figures_reach_the_page(tmp_path, monkeypatch):
    monkeypatch.setenv("OUT", str(tmp_path))
    monkeypatch.setattr(verbs, "commands", lambda model, slow: {"export": ["--version"]})
    result = verbs.measure("swan", [], False, tmp_path)
    assert result["verbs"]["export"]["peak_bytes"] > 2**20
    result["verbs"]["export"] = {"seconds": 200.0, "peak_bytes": 3 * 10**9}
    save_result("verbs_swan", result | {"command": "verbs"})
    page = performance_page.page(tmp_path)
    assert "| 200 s | **missed** |" in page and "| 3 GB | met |" in page and "| `export` | 200 | 2861 |" in page
