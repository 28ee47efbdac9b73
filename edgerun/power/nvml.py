"""A discrete GPU's sensors, through NVML. Each call is probed on its own: support varies by GPU and driver."""

from contextlib import suppress
from typing import Any

import pynvml  # type: ignore[import-untyped]

from edgerun.errors import EngineError
from edgerun.power.sample import Sample

_IDLE = 0x1
# Power cap, hardware slowdown, both thermal slowdowns and the power brake. The other bits are no throttling.
THROTTLE_REASONS = 0xEC


def mode_name(power_limit_w: float | None) -> str | None:
    """A discrete GPU has no named modes. Its power limit plays their part, since it sets the speed under load."""
    return f"{power_limit_w:.0f}W" if power_limit_w else None


class NvmlSensor:
    """`gpu` is NVML's index or a UUID. Prefer the UUID with several GPUs, since CUDA numbers them differently."""

    name = "nvml"

    def __init__(self, gpu: int | str = 0) -> None:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            raise EngineError(str(error)) from error
        find = pynvml.nvmlDeviceGetHandleByUUID if isinstance(gpu, str) else pynvml.nvmlDeviceGetHandleByIndex
        try:
            self._device = find(gpu)
        except pynvml.NVMLError as error:
            self.close()
            raise EngineError(f"GPU {gpu}: {error}") from error

    def read(self) -> Sample:
        power_mw = self._instant_power_mw() or self._query(["GetPowerUsage"])
        temp_c = self._query(["GetTemperatureV", "GetTemperature"], pynvml.NVML_TEMPERATURE_GPU)
        clock_mhz = self._query(["GetClockInfo"], pynvml.NVML_CLOCK_SM)
        limit_mw = self._query(["GetEnforcedPowerLimit"])
        reasons = self._query(["GetCurrentClocksEventReasons", "GetCurrentClocksThrottleReasons"])
        working = reasons is not None and not reasons & _IDLE
        # On an Orin some calls succeed and give zero, which is no reading.
        return Sample(
            power_w=power_mw / 1000 if power_mw else None,
            temp_c=float(temp_c) if temp_c else None,
            gpu_mhz=float(clock_mhz) if clock_mhz else None,
            mode=mode_name(limit_mw and limit_mw / 1000),
            throttled=None if reasons is None else bool(reasons & THROTTLE_REASONS),
            gpu_cap_mhz=float(clock_mhz) if clock_mhz and working else None,
        )

    def close(self) -> None:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()

    def _instant_power_mw(self) -> int | None:
        """GetPowerUsage averages over a second on Ampere and later; this field does not."""
        fields = self._query(["GetFieldValues"], [pynvml.NVML_FI_DEV_POWER_INSTANT])
        if fields is None or fields[0].nvmlReturn != pynvml.NVML_SUCCESS:
            return None
        return int(fields[0].value.uiVal)

    def _query(self, calls: list[str], *arguments: object) -> Any:
        """The first answer among a call's names, newest first. An older binding or driver lacks the newer name."""
        for call in calls:
            with suppress(pynvml.NVMLError, AttributeError):
                return getattr(pynvml, f"nvmlDevice{call}")(self._device, *arguments)
        return None
