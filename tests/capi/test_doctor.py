"""`edgerun doctor --self-test`, against the simulated GPU."""

import json
import sys

import pytest
from typer.testing import CliRunner

from edgerun.cli import app


def self_test():
    result = CliRunner().invoke(app, ["doctor", "--self-test", "--json"])
    row = json.loads(result.stdout)["checks"][-1]
    assert (row["check"], result.exit_code) == ("self-test", 0 if row["ok"] else 1)
    return row["ok"], row["detail"]


def test_an_engine_runs_inside_an_if_node_without_torch_or_the_compiler(simulated_gpu, monkeypatch):
    from simulated.driver import CONDITIONAL, GRAPH

    for name in {"torch", "edgerun.compiler", *sys.modules}:
        if name == "torch" or name.startswith(("edgerun.compiler", "edgerun.backends.torch_")):
            monkeypatch.setitem(sys.modules, name, None)
    assert self_test() == (True, "a tensorrt engine ran, and was skipped, inside an IF node on Simulated GPU")
    (condition,) = (node for node in simulated_gpu.executables[-1].nodes if node.kind == CONDITIONAL)
    assert [node.kind for node in condition.graph.nodes] == [GRAPH]
    assert simulated_gpu.calls["cuGraphLaunch"] >= 3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("old driver", "need CUDA 12.4"),
        ("host node", "holds a HOST node"),
        ("wrong numbers", "misses the references"),
        ("body always runs", "with its gate closed"),
        ("no TensorRT", "use JetPack's TensorRT"),
    ],
)
def test_it_fails_and_says_why(fault, message, simulated_gpu, monkeypatch):
    if fault == "old driver":
        simulated_gpu.driver_version = 12020
    elif fault == "host node":
        simulated_gpu.tensorrt.host_node = True
    elif fault == "wrong numbers":
        simulated_gpu.tensorrt.spoil = lambda graph, result: result * 2
    elif fault == "body always runs":
        replay = simulated_gpu.replay

        def replay_every_body(graph):
            order = replay(graph)
            for node in graph.nodes:
                if node.condition is not None:
                    replay(node.graph)
            return order

        simulated_gpu.replay = replay_every_body
    else:
        monkeypatch.setitem(sys.modules, "tensorrt", None)
    works, detail = self_test()
    assert not works and message in detail


@pytest.mark.gpu
def test_on_this_gpu():
    pytest.importorskip("tensorrt_rtx")
    works, detail = self_test()
    assert works, detail
