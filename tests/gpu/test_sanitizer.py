import shutil
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.gpu
CASES = {
    "memcheck": "onnx-1] or onnx-2] or module-0 or tile or strided or max or compaction",
    "racecheck": "tile or strided",
}


@pytest.mark.parametrize("tool", CASES)
def test_compute_sanitizer_finds_nothing(tool):
    if not (sanitizer := shutil.which("compute-sanitizer")):
        pytest.skip("compute-sanitizer is not on the PATH")
    tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/gpu/test_core.py", "-k", CASES[tool]]
    # Libraries probe the driver with calls that fail on purpose.
    options = ["--tool", tool, "--error-exitcode", "9", *(["--report-api-errors", "no"] if tool == "memcheck" else [])]
    result = subprocess.run([sanitizer, *options, *tests], cwd=ROOT, capture_output=True, text=True)
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer does not support this device")
    assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-3000:]
