"""Choosing a sensor by what it really reads: NVML starts on an Orin and then reports nothing."""

from collections.abc import Callable
from pathlib import Path

from edgerun.errors import EngineError, InputError
from edgerun.power.jetson_stats import JetsonStatsSensor
from edgerun.power.nvml import NvmlSensor
from edgerun.power.sample import Sensor
from edgerun.power.sysfs import SysfsSensor


def open_sensor(source: str = "auto", *, sysfs_root: Path | None = None, gpu: int | str = 0) -> Sensor:
    """The first source that reads power, or else the first that reads a temperature.

    Raises EngineError, with each source's cause, when none reads either. With `sysfs_root`, only sysfs is tried.
    """
    sources: dict[str, Callable[[], Sensor]] = {SysfsSensor.name: lambda: SysfsSensor(sysfs_root or Path("/"))}
    if sysfs_root is None:
        sources |= {NvmlSensor.name: lambda: NvmlSensor(gpu), JetsonStatsSensor.name: JetsonStatsSensor}
    elif not (sysfs_root / "sys").is_dir():
        raise InputError(f"{sysfs_root} has no folder sys; the sysfs root stands for /, not for /sys")
    if source != "auto":
        if source not in sources:
            raise InputError(f"the sensor must be one of auto, {', '.join(sources)}; found {source!r}")
        sources = {source: sources[source]}

    causes = []
    opened: list[Sensor] = []
    chosen = None
    for name, start in sources.items():
        try:
            opened.append(start())
            sample = opened[-1].read()
        except EngineError as error:
            causes.append(f"{name}: {error}")
            continue
        if sample.power_w is not None:
            chosen = opened[-1]
            break
        if sample.temp_c is not None:
            chosen = chosen or opened[-1]
        causes.append(f"{name}: reads neither power nor temperature")
    for sensor in opened:
        if sensor is not chosen:
            sensor.close()
    if chosen is None:
        raise EngineError(f"no power sensor found ({'; '.join(causes)})")
    return chosen
