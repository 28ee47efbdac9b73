"""A Jetson's sensors through the jetson-stats service, for containers that see its socket but not sysfs."""

from edgerun.errors import EngineError
from edgerun.power.sample import Sample
from edgerun.power.tegra import hottest_c, module_power_w

_INTERVAL_S = 0.2


class JetsonStatsSensor:
    name = "jetson-stats"

    def __init__(self) -> None:
        try:
            import jtop  # type: ignore  # optional, and under the AGPL
        except ImportError as error:
            raise EngineError("not installed (it comes with edgerun[jetson])") from error
        self._failure: type[Exception] = jtop.JtopException
        try:
            self._client = jtop.jtop(interval=_INTERVAL_S)
            self._client.start()
        except self._failure as error:
            raise EngineError(str(error)) from error

    def read(self) -> Sample:
        client = self._client
        try:
            # Waits for the service's next reading, so an old one is never passed off as new.
            if not client.ok():
                raise EngineError("the jetson-stats service has stopped")
        except self._failure as error:
            raise EngineError(str(error)) from error
        rails_mw = {name: rail["power"] for name, rail in client.power.get("rail", {}).items()}
        # On an NX or a Nano the total is the rail VDD_IN. On an AGX it counts the memory rail twice.
        if "VDD_CPU_GPU_CV" in rails_mw and "tot" in client.power:
            rails_mw["VDD_IN"] = client.power["tot"]["power"]
        clocks_khz: dict[str, float] = next((gpu["freq"] for gpu in client.gpu.values()), {})
        return Sample(
            power_w=module_power_w(rails_mw),
            temp_c=hottest_c({name: zone["temp"] for name, zone in client.temperature.items()}),
            gpu_mhz=clocks_khz.get("cur", 0) / 1000 or None,
            mode=None if client.nvpmodel is None else client.nvpmodel.name,
            gpu_cap_mhz=clocks_khz.get("max", 0) / 1000 or None,
        )

    def close(self) -> None:
        self._client.close()
