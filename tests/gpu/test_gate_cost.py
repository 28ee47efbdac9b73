import json

import pytest

from benchmarks import gate_cost


@pytest.mark.gpu
def test_the_cost_of_a_gate_is_measured(uncompiled, record_property):
    results = gate_cost.measure()
    record_property("routes", json.dumps(results))
    record_property(
        "meets_target", json.dumps(all(row["per_gate_us"] <= gate_cost.TARGET_US for row in results.values()))
    )
    assert all(row["gated_us"] > 0 for row in results.values())


def test_both_graphs_run_the_same_stages_on_the_simulated_gpu(simulated_gpu):
    assert len(gate_cost.measure(rounds=1, launches=1)) == 3
    adaptive, *static = simulated_gpu.executables
    counts = [
        sum(node.graph is not None and node.condition is None for node in graph.walk()) for graph in (adaptive, *static)
    ]
    assert counts == [25, 25, 13, 1]
