"""Real TensorRT-RTX engines, which build without a GPU. Nothing here runs one."""

import numpy as np
import onnx
import pytest
import torch
from helpers import assert_same, eager, floats
from models_in_onnx import GATED_INPUTS, gated_model
from onnxruntime.quantization import QuantFormat, QuantType, quantize_static
from programs import RandomModule, random_frames, random_onnx_model

import edgerun
from edgerun.backends.onnx_runtime import plain_session
from edgerun.bundle import open_bundle
from edgerun.compiler import to_onnx
from edgerun.nn import check, gated


def build_every_stage(bundle, precision="fp16"):
    report = edgerun.build(bundle, engine="tensorrt-rtx", precision=precision, device="cpu")
    stages = [name for name, stage in open_bundle(bundle).plan.stages.items() if not stage.kernel]
    assert report.device is None and report.built + report.reused == stages
    return report


@pytest.mark.parametrize("seed", range(2))
def test_random_programs_build(seed, export):
    frame = next(random_frames(seed, 1))
    build_every_stage(export(RandomModule(seed), frame), "fp32")
    build_every_stage(export(random_onnx_model(seed), frame))


def test_both_precisions_are_kept_and_reused(export):
    bundle = export(gated_model(), GATED_INPUTS)
    assert [len(build_every_stage(bundle, precision).built) for precision in ("fp16", "fp32", "fp16")] == [2, 2, 0]
    assert all(path.stat().st_size > 300 * 300 * 2 for path in bundle.glob("engines/*.engine"))


def test_forms_that_export_rewrites_for_tensorrt(export):
    def model(image, rows, flags, memory):
        pixels = image[:, 1:].permute(1, 0).long() + (image == 0).any()
        check(flags.any(), "no flag")
        stand_in = gated(
            flags[0], lambda: pixels.float().sum().expand(300, 300) * 2, name="g", otherwise=torch.zeros(300, 300)
        )
        picked = torch.where(flags, flags.flip(0), flags == flags[0])
        return {
            "a": pixels[rows].clamp(3, 200),
            "b": picked,
            "c": stand_in,
            "d": image.T,
            "next": memory + rows.float().sum(),
        }

    inputs = {
        "image": np.arange(12, dtype=np.uint8).reshape(3, 4) * 20,
        "rows": np.array([2, -3]),
        "flags": np.array([False, True]),
    }
    bundle = export(model, inputs | {"memory": floats(2)}, state={"memory": "next"})
    build_every_stage(bundle)
    with edgerun.load(bundle, device="cpu") as runtime:
        assert_same(runtime.run(inputs).outputs, eager(model, inputs, memory=floats(2)))


def test_vectors_and_scalars(export):
    def model(x):
        v, z = x[0], x[1, 1]
        results = [v.softmax(0), v.log_softmax(0), v.argmin(), *v.topk(2), torch.layer_norm(v, [8]), v @ v, x @ v]
        results.append(v[:2].scatter(0, (v > 0).long(), (v > 0).float()))
        return {
            str(i): y for i, y in enumerate([*results, v @ x.T.expand(2, 8, 3), z.sum(), torch.where(z > 0, z, -z)])
        }

    inputs = {"x": floats(3, 8)}
    build_every_stage(bundle := export(model, inputs))
    for engine in ("onnxruntime", "torch"):
        with edgerun.load(bundle, engine=engine, device="cpu") as runtime:
            assert_same(runtime.run(inputs).outputs, eager(model, inputs))


class Convolutions(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.extra, self.head = (torch.nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))

    def forward(self, x, on):
        return self.head(gated(on, self.extra, self.stem(x).relu(), name="g"))


def quantised(folder, inputs, **options):
    to_onnx(Convolutions(), folder / "float.onnx", inputs)
    frames = iter([inputs])
    reader = type("Reader", (), {"get_next": lambda self: next(frames, None)})()
    quantize_static(
        folder / "float.onnx", folder / "int8.onnx", reader, QuantFormat.QDQ, ["Conv"], per_channel=True, **options
    )
    return folder / "int8.onnx"


def test_an_int8_model_keeps_its_pairs_with_their_operator_and_builds(tmp_path):
    inputs = {"x": floats(1, 8, 16, 16), "on": np.array(True)}
    source = quantised(tmp_path, inputs, extra_options={"ActivationSymmetric": True})
    bundle = edgerun.export(source, tmp_path / "m", inputs)
    build_every_stage(bundle)
    fed_by = []
    for stage in open_bundle(bundle).plan.stages.values():
        nodes = onnx.load(bundle / stage.files["fp16"]).graph.node
        producers = {node.output[0]: node.op_type for node in nodes}
        fed_by += [[producers.get(name) for name in node.input[:2]] for node in nodes if node.op_type == "Conv"]
    assert fed_by.count(["DequantizeLinear"] * 2) == 2 and len(fed_by) == 3
    expected = {"output": plain_session(str(source), threaded=False).run(None, inputs)[0]}  # Q/DQ as written, unfused
    for engine in ("onnxruntime", "torch"):
        with edgerun.load(bundle, engine=engine, device="cpu") as runtime:
            assert_same(runtime.run(inputs).outputs, expected, 2e-2)

    with pytest.raises(edgerun.ExportError, match="not symmetric INT8"):
        edgerun.export(quantised(tmp_path, inputs, activation_type=QuantType.QUInt8), tmp_path / "m", inputs)
