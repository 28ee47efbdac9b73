import os
from pathlib import Path

import pytest

from edgerun.devices import open_gpu
from edgerun.errors import EngineError


@pytest.fixture(scope="session")
def data_dir():
    """Real sensor data, which is not part of the project."""
    folder = os.environ.get("EDGERUN_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set EDGERUN_DATA to the folder of real sensor data")
    return Path(folder).resolve()


def pytest_collection_modifyitems(items):
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    try:
        if needing_gpu:
            open_gpu().close()
    except EngineError as error:
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason=f"needs a GPU: {error}"))
