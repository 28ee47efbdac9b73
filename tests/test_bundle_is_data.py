"""Bundles whose checksums are right and whose content is not."""

import json
import os
import shutil
import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest
from fuzzing import damaged_bytes, damaged_documents
from google.protobuf.message import DecodeError
from helpers import ROOT
from models_in_onnx import parse

import edgerun
from edgerun import bundle as bundle_module
from edgerun import files, plan_check
from edgerun.bundle import open_bundle
from edgerun.cli.inspect import describe
from edgerun.plan import Copy, If, Run, Tensor, walk
from edgerun.runtime.verify import verify
from edgerun.stage_file import read_stage_file

STORED = ROOT / "tests/stored/bundle_format_1"
INPUTS = {"points": np.ones((2, 4), "f"), "gain": 1}


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(STORED, tmp_path / "m.edgerun")


@pytest.fixture
def content():
    return json.loads((STORED / "manifest.json").read_text())["content"]


def seal(bundle, content):
    header = {"format": "edgerun-bundle", "version": 1, "sha256": bundle_module.content_sha256(content)}
    (bundle / "manifest.json").write_text(json.dumps({**header, "content": content}))


def assert_refused(bundle, message):
    """Before any engine is opened, and in little memory."""
    tracemalloc.start()
    try:
        with pytest.raises(edgerun.BundleError, match=message):
            open_bundle(bundle)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def first(content, kind):
    return next(step for step in content["plan"]["steps"] if step["type"] == kind)


def kernel_stage(content):
    return next(stage for stage in content["plan"]["stages"].values() if stage["kernel"])


def tensor(content, name):
    return content["plan"]["tensors"][content["plan"]["inputs"][name]]


def nested(step, depth):
    for _ in range(depth):
        step = {**step, "body": [step]}
    return step


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: first(c, "Run")["inputs"].__setitem__(0, "ghost"), "no tensor 'ghost'"),
        (lambda c: first(c, "Run").update(stage="ghost"), "no stage 'ghost'"),
        (lambda c: first(c, "Run")["outputs"].pop(), "tensors for . ports"),
        (lambda c: c["plan"]["steps"].append(first(c, "Run")), "2 steps are named"),
        (lambda c: tensor(c, "points").update(shape=[1, 4]), "where its stage has"),
        (lambda c: tensor(c, "points").update(shape=[2**20, 2**20]), "limit of 32 GiB"),
        (lambda c: tensor(c, "points").update(shape=[-6, -4]), "negative"),
        (lambda c: tensor(c, "points").update(dtype="object"), "has the type 'object'"),
        (lambda c: first(c, "If").update(index=4096), "entry 4096"),
        (lambda c: first(c, "If").update(index=-1), "entry -1"),
        (lambda c: first(c, "While").update(max_trips=65_537), "limit of 65,536 trips"),
        (lambda c: c["plan"]["steps"].append(nested({**first(c, "If"), "body": []}, 101)), "limit of 100 levels"),
        (lambda c: c["plan"]["steps"].append(nested({**first(c, "If"), "body": []}, 350)), "limit of 100 levels"),
        (lambda c: c["plan"]["steps"].extend([{"type": "Copy"}] * 100_001), "limit of 100,000 steps"),
        (lambda c: kernel_stage(c)["kernel"].update(name="scatter"), "scatter kernel does not take"),
        (lambda c: kernel_stage(c)["kernel"].update(options={"reverse": 1}), "compact kernel does not take"),
        (lambda c: kernel_stage(c)["outputs"][0].update(shape=[1]), "compact kernel does not take"),
        (lambda c: c["plan"].update(status=first(c, "If")["predicate"]), "status"),
        (lambda c: c["plan"]["outputs"]["next_total"].update(tensor=c["plan"]["inputs"]["total"]), "also a result"),
        (lambda c: c["plan"]["steps"].clear(), "no step writes"),
        (lambda c: c["plan"]["constants"].clear(), "no initial value"),
        (lambda c: c["plan"]["failures"].append("\ud800"), "not text"),
        (lambda c: c["examples"].clear(), "no example"),
        (lambda c: c["examples"][0]["inputs"].update(points=c["examples"][0]["inputs"]["gain"]), "has 4 bytes"),
        (lambda c: c["examples"][0]["inputs"].update(points="../secret"), "no file '../secret'"),
        (lambda c: c["checksums"].update({"/secret": ""}), "not a path inside"),
    ],
)
def test_a_plan_that_contradicts_itself_or_passes_a_limit_is_refused(change, message, bundle, content):
    change(content)
    seal(bundle, content)
    assert_refused(bundle, message)


def test_a_plan_at_the_limits_passes(bundle, content):
    content["plan"]["steps"].append(nested({**first(content, "If"), "body": []}, 100))
    seal(bundle, content)
    with edgerun.load(bundle, device="cpu", deadline_ms=60_000) as runtime:
        assert runtime.run(INPUTS).outputs["next_total"].shape == (4,)
    plan = open_bundle(STORED).plan
    empty = replace(next(step for step in plan.steps if isinstance(step, If)), body=())
    room = 100_000 - len(list(walk(plan.steps)))
    plan_check.check_plan(replace(plan, steps=(*plan.steps, *[empty] * room)))
    with pytest.raises(ValueError, match="limit of 100,000 steps"):
        plan_check.check_plan(replace(plan, steps=(*plan.steps, *[empty] * (room + 1))))


def test_only_a_scatter_may_work_in_place(export):
    text = """m (float[4, 2] table, int64[3, 1] rows, float[3, 2] updates) => (float[4, 2] y) {
        y = ScatterND <reduction = "add"> (table, rows, updates) }"""
    inputs = {"table": np.ones((4, 2), "f"), "rows": np.zeros((3, 1), "i8"), "updates": np.ones((3, 2), "f")}
    plan = open_bundle(export(parse(text), inputs)).plan
    run = next(step for step in plan.steps if isinstance(step, Run) and plan.stages[step.stage].kernel)
    others = [step for step in plan.steps if step is not run]
    in_place = replace(plan, steps=(*others, replace(run, outputs=run.inputs[:1]), Copy(run.inputs[0], run.outputs[0])))
    plan_check.check_plan(in_place)
    stage = plan.stages[run.stage]
    for changed, message in (
        (replace(stage, kernel=None), "overlaps"),
        (replace(stage, inputs=(*stage.inputs[:2], Tensor((3, 9), "float32"))), "does not take"),
        (replace(stage, kernel=replace(stage.kernel, options={"reduction": "other"})), "does not take"),
    ):
        with pytest.raises(ValueError, match=message):
            plan_check.check_plan(replace(in_place, stages={**plan.stages, run.stage: changed}))


def test_export_refuses_what_could_not_be_loaded(export, monkeypatch, tmp_path):
    monkeypatch.setattr(plan_check, "MAX_STEPS", 0)
    with pytest.raises(edgerun.ExportError, match="limit of 0 steps"):
        export(parse("m (float x) => (float y) { y = Neg (x) }"), {"x": 1.0})
    assert [path.suffix for path in tmp_path.iterdir()] == [".onnx"]


@pytest.mark.parametrize(
    ("pattern", "size_bytes", "message"),
    [
        ("manifest.json", 129 << 20, "limit of 128 MiB"),
        ("stages/*.onnx", 65 << 20, "limit of 64 MiB"),
        ("stages/weights/*", 257 << 30, "limit of 256 GiB"),
    ],
)
def test_a_huge_file_is_refused_unread(pattern, size_bytes, message, bundle):
    os.truncate(next(bundle.glob(pattern)), size_bytes)  # sparse
    assert_refused(bundle, message)


def test_endless_brackets_are_refused(bundle):
    (bundle / "manifest.json").write_text("[" * 1_000_000)
    assert_refused(bundle, "limit of 100 levels")


@pytest.mark.parametrize(
    "pattern",
    ["manifest.json", "stages", "stages/*.onnx", "stages/weights", "references/*", "calibrations/*", "engines", "*/a"],
)
def test_a_link_is_refused_though_what_it_leads_to_is_right(pattern, bundle, tmp_path):
    files.write_atomically(bundle / "engines" / "a", b"")
    inside = next(bundle.glob(pattern))
    inside.symlink_to(inside.rename(tmp_path / "outside"))
    assert_refused(bundle, "symbolic link")


def test_a_link_to_the_bundle_itself_is_followed(tmp_path):
    (tmp_path / "current").symlink_to(STORED)
    assert open_bundle(tmp_path / "current").plan == open_bundle(STORED).plan


def test_export_writes_through_no_link(bundle, tmp_path):
    (bundle / "stages").symlink_to((bundle / "stages").rename(tmp_path / "outside"))
    onnx.save(parse("m (float x) => (float y) { y = Neg (x) }"), tmp_path / "m.onnx")
    with pytest.raises(edgerun.BundleError, match="not a bundle"):
        edgerun.export(tmp_path / "m.onnx", bundle, {"x": 1.0})
    assert sorted(os.listdir(tmp_path / "outside")) == sorted(os.listdir(STORED / "stages"))  # noqa: PTH208


def test_a_pipe_is_refused_unopened(bundle):
    os.mkfifo(bundle / "calibrations" / "a.json")
    assert_refused(bundle, "not a plain file")


def external(location):
    weight = onnx.TensorProto(name="extra", dims=[1], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
    weight.external_data.add(key="location", value=location)
    return weight


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g: g.initializer.append(external("../../secret")), "not in the bundle"),
        (lambda g: g.initializer.append(external("/secret")), "not in the bundle"),
        (lambda g: g.initializer.append(external("weights/unlisted.bin")), "not in the bundle"),
        (
            lambda g: g.node.append(onnx.helper.make_node("Constant", [], ["c"], value=external("s"))),
            "refers to a file",
        ),
        (lambda g: g.sparse_initializer.add(values=external("secret")), "refers to a file"),
        (lambda g: g.node.add(op_type="EPContext", domain="com.microsoft"), "operator 'EPContext'"),
        (lambda g: g.node.add(op_type="Loop"), "operator 'Loop'"),
        (lambda g: g.output[0].type.tensor_type.shape.dim.add(dim_value=1000), "other inputs or outputs"),
    ],
)
def test_a_stage_file_reads_only_listed_weights_and_holds_only_plain_operators(change, message, bundle, content):
    name = kernel_stage(content)["files"]["fp32"]
    model = onnx.load(bundle / name, load_external_data=False)
    change(model.graph)
    (bundle / name).write_bytes(model.SerializeToString())
    content["checksums"][name] = files.file_sha256(bundle / name)
    seal(bundle, content)
    assert_refused(bundle, message)


def test_fuzzed_stage_files_are_refused_or_read_as_onnx_reads_them():
    data = next(
        data for data in map(type(ROOT).read_bytes, sorted(STORED.glob("stages/*.onnx"))) if b"location" in data
    )
    agreed = 0
    for damaged in damaged_bytes(data, 1500):
        try:
            found = read_stage_file(damaged)
            graph = onnx.load_model_from_string(damaged).graph
        except (ValueError, DecodeError):
            continue
        entries = [entry for weight in graph.initializer for entry in weight.external_data]
        assert found.weight_files == {entry.value for entry in entries if entry.key == "location"}
        assert set(found.inputs) == {port.name for port in graph.input}
        agreed += 1
    assert agreed > 20


def test_fuzzed_plans_are_refused_or_run(bundle, content):
    outcomes = Counter()
    for damaged in damaged_documents(content, 200):
        seal(bundle, damaged)
        try:
            describe(bundle)
            with edgerun.load(bundle, device="cpu", deadline_ms=60_000) as runtime:
                verify(runtime)
            outcomes["ran"] += 1
        except edgerun.EdgerunError:
            outcomes["refused"] += 1
    assert outcomes["refused"] > outcomes["ran"] > 10


def test_fuzzed_calibrations_are_refused_or_steer(bundle):
    path, outcomes = next(bundle.glob("calibrations/*")), Counter()
    for damaged in damaged_documents(json.loads(path.read_text()), 50):
        path.write_text(json.dumps(damaged))
        try:
            with edgerun.load(bundle, device="cpu", deadline_ms=60_000, strict=True) as runtime:
                outcomes[runtime.run(INPUTS).budget in (1, 2)] += 1
        except edgerun.EdgerunError as error:
            assert path.name in str(error) or "no calibration" in str(error)
            outcomes["refused"] += 1
    assert outcomes.keys() == {True, "refused"}
