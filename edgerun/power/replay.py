"""Recorded telemetry in place of a live sensor."""

from pathlib import Path

from edgerun.errors import EngineError, InputError
from edgerun.files import read_text
from edgerun.power.nvidia_smi import HEADER, parse_nvidia_smi
from edgerun.power.sample import Sample
from edgerun.power.tegrastats import READING_START, parse_tegrastats

MAX_LOG_BYTES = 1 << 30  # three days of tegrastats at ten lines a second


def read_log(path: Path) -> list[Sample]:
    """The samples of a tegrastats log or an nvidia-smi CSV file, told apart by content."""
    # A power cut leaves zeros where the last lines should be.
    text = read_text(path, MAX_LOG_BYTES).replace("\0", "")
    if READING_START.search(text):
        samples = parse_tegrastats(text)
    elif HEADER.search(text):
        try:
            samples = parse_nvidia_smi(text)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
    else:
        raise InputError(
            f"{path} holds no sensor readings: expected tegrastats lines, or nvidia-smi CSV "
            "whose header line names power.draw or temperature.gpu (record it without noheader)"
        )
    if all(sample.power_w is None and sample.temp_c is None for sample in samples):
        raise InputError(f"{path} holds no power or temperature value (on a Jetson, record with tegrastats)")
    return samples


class ReplaySensor:
    """Gives a log's next sample at each reading, so the sampler's interval sets the pace."""

    name = "replay"

    def __init__(self, path: Path) -> None:
        self._samples = iter(read_log(path))

    def read(self) -> Sample:
        sample = next(self._samples, None)
        if sample is None:
            raise EngineError("the log has ended")
        return sample

    def close(self) -> None:
        """The log was read whole."""
