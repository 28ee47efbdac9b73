import ctypes
from contextlib import closing

import numpy as np
import pytest
import torch
from helpers import assert_same, eager, floats, stock_onnx_runtime
from kernel_cases import KERNEL_CASES

import edgerun
from edgerun.devices import kernels, open_gpu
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


def test_fp16_features_are_summed_in_fp32_by_the_emulated_kernel(export, simulated_gpu):
    layer = torch.nn.Linear(320, 320).requires_grad_(False)

    def model(x, slot):
        return layer(torch.zeros(4, 320).index_add(0, slot, layer(x + 9).abs()) / 1500)

    inputs = {"x": floats(3000, 320), "slot": np.arange(3000) % 2}
    with edgerun.load(export(model, inputs)) as runtime:
        (stage,) = (stage for stage in runtime.workspace.plan.stages.values() if stage.kernel)
        assert (stage.inputs[-1].half, stage.outputs[0].half) == (True, False)
        assert_same(runtime.run(inputs).outputs, eager(model, inputs), 2e-3)


def test_padding_that_goes_to_one_row_takes_few_emulated_atomics(export, simulated_gpu):
    def model(x, slot):
        return torch.zeros(101, 3).index_add(0, slot, x)

    inputs = {"x": floats(1700, 3), "slot": np.minimum(np.arange(1700), 100)}
    atomic_adds = ctypes.c_longlong.in_dll(simulated_gpu.library.dll, "atomic_adds")
    with edgerun.load(export(model, inputs)) as runtime:
        atomic_adds.value = 0
        assert_same(runtime.run(inputs).outputs, eager(model, inputs))
    assert atomic_adds.value == 3 * (100 + 101)  # the real points, and each span of 16 that holds padding


def test_the_emulated_kernel_widens_every_fp16_number(simulated_gpu):
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    table, rows = np.zeros(len(halves), np.float32), np.zeros(1, np.int64)
    addresses = (array.ctypes.data for array in (table, rows, halves))
    with closing(open_gpu()) as gpu, gpu.active():
        gpu.load_kernels(kernels.compile_cubin(gpu.architecture, True))
        gpu.launcher(kernels.Launch("scatter_add_float16", 2, (*addresses, len(halves), 1, len(halves))))()
        gpu.synchronize()
    np.testing.assert_array_equal(table, halves.astype(np.float32))
