import numpy as np
import pytest
from helpers import assert_same, stock_onnx_runtime
from kernel_cases import KERNEL_CASES

import edgerun
from edgerun.devices import kernels
from edgerun.nn import pruned


@pytest.mark.parametrize("architecture", ["sm_87", "sm_89", "sm_90"])
def test_every_kernel_compiles(architecture, simulated_library):
    cubin = kernels.compile_cubin(architecture)
    assert cubin.startswith(b"\x7fELF")
    assert len(simulated_library.arities) > 20
    assert all(f".text.{name}\0".encode() in cubin for name in simulated_library.arities)


def test_a_compiler_error_is_passed_on():
    with pytest.raises(edgerun.EngineError, match=r"sm_1: .*gpu-architecture"):
        kernels.compile_cubin("sm_1")


@pytest.mark.parametrize("case", KERNEL_CASES)
def test_emulated_kernels_equal_onnx_runtime(case, export, simulated_gpu):
    model, inputs = KERNEL_CASES[case]
    with edgerun.load(export(model, inputs)) as runtime:
        assert any(stage.kernel for stage in runtime.workspace.plan.stages.values())
        assert_same(runtime.run(inputs).outputs, stock_onnx_runtime(model.SerializeToString())(inputs), 0)


def test_emulated_compaction_over_several_tiles(export, simulated_gpu):
    def model(x, keep):
        return pruned(lambda kept, valid: kept, x, keep, buckets=[], name="p")

    x = np.arange(1, 5001, dtype=np.int32)
    with edgerun.load(export(model, {"x": x, "keep": x > 0})) as runtime:
        for keep in (x > 0, x < 0, x == 5000, x % 3 == 0, x <= 2048):
            expected = np.pad(x[keep], (0, (~keep).sum()))
            np.testing.assert_array_equal(runtime.run({"x": x, "keep": keep}).outputs["output"], expected)
