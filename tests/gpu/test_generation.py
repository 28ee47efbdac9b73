from collections import Counter

import pytest
from helpers import count_driver_calls
from writers import PROMPTS, export_writer, greedy, small_network, written

import edgerun

pytestmark = pytest.mark.gpu


def test_a_whole_answer_is_one_launch(tmp_path):
    network = small_network()
    bundle = export_writer(network, tmp_path / "m.edgerun")
    for precision, limit in (("fp32", 12), ("fp16", 3)):
        with edgerun.load(bundle, dispatch="graph", precision=precision) as runtime:
            for prompt in PROMPTS if precision == "fp32" else PROMPTS[:1]:
                with count_driver_calls(calls := Counter()):
                    assert written(runtime, prompt, limit) == greedy(network, prompt, limit)
                assert calls["cuGraphLaunch"] == 1
