"""The race on a real GPU. Its figures go to a file of their own, from which docs/performance.md is made."""

import json
from contextlib import closing

import pytest
from helpers import command

from benchmarks.result_files import WORKLOADS, result_path
from edgerun.devices import open_gpu

pytestmark = pytest.mark.gpu
LIMIT_S = 420  # leaves time for Python's start within a part of `make gpu-check`


@pytest.mark.parametrize("workload", WORKLOADS)
def test_race(workload, record_property):
    ended = command("-m", "benchmarks.race", workload, "--device", "cuda", "--limit-s", LIMIT_S)
    assert ended.returncode == 0, ended.stdout + ended.stderr[-4000:]
    with closing(open_gpu()) as gpu:
        result = json.loads(result_path(f"race_{workload}_{gpu.name}").read_text())
    statuses = {name: entry["status"] for name, entry in result["entrants"].items()}
    record_property("entrants", json.dumps(statuses))
    assert result["dispatch"] == "graph"
    assert "failed" not in statuses.values(), ended.stderr[-4000:]
    assert {statuses[name] for name in ("host-dispatch", "static-route", "eager")} == {"raced"}
