"""Sensors against made-up sysfs trees and stand-ins for the vendors' libraries. No hardware is involved."""

import json
import os
import sys
import threading
from types import SimpleNamespace

import pynvml
import pytest

from edgerun.cli.power import power
from edgerun.errors import EngineError, InputError
from edgerun.power import Sample, Sampler, detect, open_sensor
from edgerun.power.nvml import NvmlSensor
from edgerun.power.sysfs import SysfsSensor

AGX = {"VDD_GPU_SOC": 12, "VDD_CPU_CV": 0, "VIN_SYS_5V0": 5, "VDDQ_VDD2_1V8AO": 2}
NANO = {"VDD_IN": 17, "VDD_CPU_GPU_CV": 6, "VDD_SOC": 3}
MODES = "# < POWER_MODEL ID=2 NAME=x >\n< POWER_MODEL ID=0 NAME=MAXN >\n<POWER_MODEL ID=2 NAME=MODE_30W>\n"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


def jetson(root, rails_w=AGX, devfreq="sys/class/devfreq/17000000.gpu", zone="{}-thermal"):
    for index, (rail, watts) in enumerate(rails_w.items()):
        chip, channel = divmod(index, 3)
        folder = root / f"sys/bus/i2c/drivers/ina3221/1-004{chip}/hwmon/hwmon{chip + 3}"
        n = channel + 1
        write(folder, {f"in{n}_label": rail, f"in{n}_input": 5000, f"curr{n}_input": watts * 200, "in7_label": "sum"})
    zones = {zone.format("CPU"): 55500, zone.format("GPU"): -256000, zone.format("tj"): 56250, "iwlwifi_1": 80000}
    for index, (kind, millidegrees) in enumerate(zones.items()):
        write(root / f"sys/class/thermal/thermal_zone{index}", {"type": kind, "temp": millidegrees})
    for index, (kind, state) in enumerate({"devfreq-17000000.gpu": 0, "pwm-fan": 2, "hot-surface-alert": 1}.items()):
        write(root / f"sys/class/thermal/cooling_device{index}", {"type": kind, "cur_state": state})
    write(root / devfreq, {"cur_freq": 306000000, "max_freq": 612000000})
    write(root, {"etc/nvpmodel.conf": MODES, "var/lib/nvpmodel/status": "pmode:0002 fmode:quiet"})
    return root


@pytest.mark.parametrize(
    "board",
    [
        (AGX, "sys/devices/17000000.ga10b/devfreq/17000000.ga10b", "{}-therm"),
        (AGX, "sys/devices/platform/17000000.gpu/devfreq_dev"),
        (NANO,),
    ],
    ids=["AGX on JetPack 5", "AGX on JetPack 6", "Nano on JetPack 7"],
)
def test_sysfs_reads_module_power_from_the_right_rails(tmp_path, board):
    assert SysfsSensor(jetson(tmp_path, *board)).read() == Sample(17.0, 56.25, 306.0, "MODE_30W", False, 612.0)


def test_sysfs_follows_changes_and_gives_no_partial_sum(tmp_path):
    sensor = SysfsSensor(jetson(tmp_path))
    write(tmp_path, {"var/lib/nvpmodel/status": "pmode:0007", "sys/class/thermal/cooling_device0/cur_state": 1})
    next(tmp_path.rglob("1-0040/hwmon/*/curr1_input")).unlink()
    sample = sensor.read()
    assert (sample.power_w, sample.mode, sample.throttled) == (None, "pmode:7", True)


def test_sysfs_takes_offline_zones_as_unknown(tmp_path, monkeypatch):
    sensor, read = SysfsSensor(jetson(tmp_path)), os.read

    def offline(descriptor, size):
        if (content := read(descriptor, size)) in (b"55500\n", b"56250\n"):
            raise BlockingIOError
        return content

    monkeypatch.setattr(os, "read", offline)
    sample = sensor.read()
    assert (sample.power_w, sample.temp_c) == (17.0, None)


@pytest.fixture
def driver(monkeypatch):
    """Stands for the NVML library underneath the real binding. A call that is not in the dict is not supported."""
    calls = dict.fromkeys(["nvmlShutdown", "nvmlDeviceGetHandleByIndex_v2"], lambda *_: 0)
    unsupported = pynvml.NVML_ERROR_NOT_SUPPORTED
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", lambda name: calls.get(name, lambda *_: unsupported))
    return calls


def answers(value, field="value"):
    def call(*arguments):
        setattr(arguments[-1]._obj, field, value)
        return pynvml.NVML_SUCCESS

    return call


def power_field(milliwatts, status):
    def call(_device, _count, fields):
        fields._obj[0].value.uiVal, fields._obj[0].nvmlReturn = milliwatts, status
        return pynvml.NVML_SUCCESS

    return call


def test_nvml_prefers_instant_power_and_the_newer_calls(driver):
    driver.update(
        nvmlDeviceGetFieldValues=power_field(380_500, pynvml.NVML_SUCCESS),
        nvmlDeviceGetPowerUsage=answers(200_000),
        nvmlDeviceGetTemperatureV=answers(61, "temperature"),
        nvmlDeviceGetClockInfo=answers(2520),
        nvmlDeviceGetEnforcedPowerLimit=answers(450_000),
        nvmlDeviceGetCurrentClocksEventReasons=answers(0x4),
    )
    assert NvmlSensor().read() == Sample(380.5, 61.0, 2520.0, "450W", True, 2520.0)


def test_nvml_falls_back_on_older_calls_and_idle_is_not_throttled(driver):
    driver.update(
        nvmlDeviceGetFieldValues=power_field(7, pynvml.NVML_ERROR_NOT_SUPPORTED),
        nvmlDeviceGetPowerUsage=answers(52_000),
        nvmlDeviceGetTemperature=answers(40),
        nvmlDeviceGetClockInfo=answers(210),
        nvmlDeviceGetCurrentClocksThrottleReasons=answers(0x1),
    )
    assert NvmlSensor().read() == Sample(52.0, 40.0, 210.0, None, False, None)


def install_jtop(monkeypatch, rails_w, total_w):
    client = SimpleNamespace(
        start=lambda: None,
        ok=lambda: True,
        close=lambda: None,
        power={"rail": {name: {"power": w * 1000} for name, w in rails_w.items()}, "tot": {"power": total_w * 1000}},
        temperature={"gpu": {"temp": -256}, "tj": {"temp": 56.25}},
        gpu={"gpu": {"freq": {"cur": 306000, "max": 612000}}},
        nvpmodel=SimpleNamespace(name="MODE_30W"),
    )
    monkeypatch.setitem(sys.modules, "jtop", SimpleNamespace(jtop=lambda interval: client, JtopException=OSError))


@pytest.fixture
def no_sysfs(monkeypatch, tmp_path):
    class Empty(SysfsSensor):
        def __init__(self, _root):
            super().__init__(tmp_path)

    monkeypatch.setattr(detect, "SysfsSensor", Empty)


@pytest.mark.parametrize("board", [(AGX, 19), ({"VDD_CPU_GPU_CV": 6, "VDD_SOC": 3}, 17)], ids=["AGX", "Nano"])
def test_a_source_that_starts_but_reads_nothing_is_passed_over(driver, no_sysfs, monkeypatch, board):
    driver["nvmlDeviceGetPowerUsage"] = answers(0)
    install_jtop(monkeypatch, *board)
    sensor = open_sensor()
    assert (sensor.name, sensor.read()) == ("jetson-stats", Sample(17.0, 56.25, 306.0, "MODE_30W", None, 612.0))


def test_no_sensor_names_every_cause(driver, no_sysfs, monkeypatch):
    monkeypatch.setitem(sys.modules, "jtop", None)
    with pytest.raises(EngineError, match=r"sysfs: reads neither.*nvml: reads neither.*jetson-stats: not installed"):
        open_sensor()


def test_temperature_alone_is_better_than_no_sensor(tmp_path):
    sample = open_sensor(sysfs_root=jetson(tmp_path, rails_w={})).read()
    assert (sample.power_w, sample.temp_c) == (None, 56.25)


def test_the_sampler_outlives_a_failure_and_a_hang_only_ages_its_sample(caplog):
    hung, release, closed = threading.Event(), threading.Event(), threading.Event()
    script = [OSError("bus error"), OSError("bus error"), Sample(5.0)]

    def read():
        if not script:
            hung.set()
            release.wait()
            return Sample()
        if isinstance(step := script.pop(0), Exception):
            raise step
        return step

    sampler = Sampler(SimpleNamespace(name="scripted", read=read, close=closed.set), interval_s=0)
    assert hung.wait(30)
    assert sampler.latest.power_w == 5.0
    assert sampler.latest.time_ns > 0
    assert caplog.text.count("bus error") == 1
    sampler.close()
    assert not closed.is_set()
    release.set()
    assert closed.wait(30)


def test_the_command_prints_json_lines_or_a_table(tmp_path, capsys):
    power(sysfs_root=jetson(tmp_path), count=2, interval_s=0, as_json=True)
    expected = {"power_w": 17.0, "temp_c": 56.25, "gpu_mhz": 306.0, "mode": "MODE_30W", "throttled": False}
    assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == [expected] * 2
    power(sysfs_root=tmp_path, count=1)
    assert capsys.readouterr().out.split() == [*expected, "17.0", "56.2", "306.0", "MODE_30W", "no"]


def test_the_command_refuses_options_that_make_no_sense(tmp_path):
    with pytest.raises(InputError, match="stands for /"):
        power(sysfs_root=tmp_path)
    with pytest.raises(InputError, match="one of auto, sysfs, nvml, jetson-stats"):
        power(sensor="tegra")
    with pytest.raises(InputError, match="--replay"):
        power(replay=tmp_path, sysfs_root=tmp_path)
