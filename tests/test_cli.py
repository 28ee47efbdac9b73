import json
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from helpers import command, floats
from models_in_onnx import GATED_INPUTS, gated_model, parse

from edgerun import cli


@pytest.fixture
def edgerun(tmp_path, monkeypatch, capsys):
    """The command line, in a folder that holds a model, a frame and their bundle."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["edgerun", *arguments])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return SimpleNamespace(status=ended.value.code, **capsys.readouterr()._asdict())

    monkeypatch.chdir(tmp_path)
    onnx.save(gated_model(), "m.onnx")
    np.savez("frame.npz", **GATED_INPUTS)
    assert run("export", "m.onnx", "-o", "m.edgerun", "--inputs", "frame.npz").out.startswith("m.edgerun: 2 stages")
    return run


def test_the_three_kinds_of_input_file_agree(edgerun):
    np.save("x.npy", np.asfortranarray(GATED_INPUTS["x"].astype(">f4")))
    np.save("on.npy", True)
    GATED_INPUTS["x"].tofile("x.bin")
    results = []
    for inputs in (["frame.npz"], ["x=x.npy", "on=on.npy"], ["x=x.bin", "on=on.npy"]):
        result = edgerun("run", "m.edgerun", *(f"--inputs={name}" for name in inputs), "--outputs", "out.npz", "--json")
        assert json.loads(result.out)["frames"][0]["route"] == {"gate": 1}
        results.append(np.load("out.npz")["y"])
    np.testing.assert_array_equal(results[1:], results[:2])


def test_a_folder_runs_in_natural_order_with_state_and_a_budget(edgerun, tmp_path):
    text = "m (float x, float h, float budget) => (float file) { s = Mul (h, budget) file = Add (s, x) }"
    onnx.save(parse(text), "s.onnx")
    np.savez("example.npz", x=np.float32(0), h=np.float32(0))
    edgerun("export", "s.onnx", "-o", "s.edgerun", "-i", "example.npz", "--budgets", "0.1,10", "--state", "h=file")
    (tmp_path / "drive").mkdir()
    for number, x in ((1, 1), (2, 2), (10, 3)):
        np.savez(f"drive/frame{number}.npz", x=np.float32(x))
    assert edgerun("run", "s.edgerun", "-i", "drive", "-o", "out.npz", "--budget", "10").status == 0
    assert np.load("out.npz")["file"].tolist() == [1, 12, 123]
    assert edgerun("verify", "s.edgerun").status == 0


def test_inspect_verify_build_and_doctor(edgerun):
    summary = json.loads(edgerun("inspect", "m.edgerun", "--json").out)
    assert [(stage["name"], stage["under"]) for stage in summary["stages"]] == [("stem", []), ("layer", ["gate"])]
    assert "Engines: 2" in edgerun("inspect", "m.edgerun").out
    verified = json.loads(edgerun("verify", "m.edgerun", "--engine", "torch", "--precision", "fp16", "--json").out)
    assert verified["passed"] and all(1e-5 < stage["error"] < 1e-2 for stage in verified["stages"])
    assert "2 stages match their references" in edgerun("build", "m.edgerun").out
    assert "Not checked" in edgerun("build", "m.edgerun", "--engine", "tensorrt-rtx", "--device", "cpu").out
    checks = {row["check"]: row["ok"] for row in json.loads(edgerun("doctor", "--json").out)["checks"]}
    assert checks["run on the CPU"] and checks["kernels"] and checks["export"]


def test_verify_exits_1_and_names_the_stage(edgerun, simulated_gpu):
    edgerun("build", "m.edgerun")
    simulated_gpu.tensorrt.spoil = lambda graph, result: result * np.nan
    result = edgerun("verify", "m.edgerun")
    assert result.status == 1 and result.err.endswith("error: stage 'stem' gives NaN or infinity\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run nowhere -i frame.npz", "no such path"),
        ("run m.edgerun", "is missing"),
        ("run m.edgerun -i absent.npz", "cannot read absent.npz"),
        ("run m.edgerun -i m.onnx", "not a whole .npz"),
        ("run m.edgerun -i short.npz", "not a whole .npz"),
        ("run m.edgerun -i objects.npz", "plain arrays"),
        ("run m.edgerun -i x.npy", "give it as NAME=x.npy"),
        ("run m.edgerun -i x=short.bin", "has 8 bytes, but input 'x' (float32[300, 300]) takes 360000"),
        ("run m.edgerun -i y=short.bin", "the model takes x, on"),
        ("run m.edgerun -i frame.npz -i x=x.npy", "given twice"),
        ("run m.edgerun -i frame.npz --budget 4", "budget 4 is not offered"),
        ("run m.edgerun -i frame.npz -o frame.npz", "would overwrite"),
        ("run m.edgerun -i frame.npz -o no/out.npz", "folder that exists"),
        ("export m.onnx -o frame.npz -i frame.npz", "is not a bundle"),
        ("export m.onnx -o new", "takes --inputs"),
        ("export m.pt -o new", "neither an .onnx file"),
        ("export empty.py -o new", "no function recipe()"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(arguments, message, edgerun, tmp_path):
    np.save("x.npy", floats(2))
    np.savez("objects.npz", x=np.array([{}]))
    floats(2).tofile("short.bin")
    (tmp_path / "short.npz").write_bytes((tmp_path / "frame.npz").read_bytes()[:500])
    (tmp_path / "empty.py").touch()
    before = {path: path.stat().st_mtime_ns for path in tmp_path.glob("[!_]*") if path.is_file()}
    result = edgerun(*arguments.split())
    assert (result.status, result.out) == (2, "")
    assert result.err.count("error: ") == 1 and message in result.err.splitlines()[-1]
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.glob("[!_]*") if path.is_file()}
    assert not (tmp_path / "new").exists()


def test_running_a_bundle_needs_neither_torch_nor_the_compiler(edgerun, tmp_path):
    script = """
import sys
from edgerun import cli
assert "numpy" not in sys.modules, "--help must stay quick"
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnx_ir", "onnxscript", "cuda", "edgerun.compiler"]))
cli.main()
"""
    for verb in (["run", "-i", tmp_path / "frame.npz"], ["verify"], ["inspect"], ["build"]):
        result = command("-c", script, *verb, tmp_path / "m.edgerun")
        assert result.returncode == 0, result.stderr
