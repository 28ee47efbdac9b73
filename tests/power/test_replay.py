"""Logs as people save them. The inline ones are made up; the recorded ones come from EDGERUN_DATA."""

import json
import re

import pytest

from edgerun.cli.power import power
from edgerun.errors import EngineError, InputError
from edgerun.power import ReplaySensor, Sample, read_log

TEGRASTATS = "".join(
    f"02-03-2026 08:00:0{second} RAM 70/628MB (lfb 9x4MB) CPU [4%@1728,off] GR3D_FREQ 95%@[610,0] CV0@-256C "
    f"Tboard@70C cpu@51C tj@5{second}.5C VDD_GPU_SOC {second}000mW/7600mW VDD_CPU_CV 1000mW/1100mW "
    "VIN_SYS_5V0 5000mW/5400mW VDDQ_VDD2_1V8AO 1500mW/1400mW\n"
    for second in (1, 2, 3)
)
HEADER = "timestamp, temperature.gpu, clocks.current.sm [MHz], power.draw [W]\n"
NVIDIA_SMI = HEADER + "".join(f"2026/02/03 08:00:00.1, 4{n}, 2520 MHz, 10{n}.25 W\n" for n in (1, 2, 3))
EXPECTED = {
    TEGRASTATS: [Sample(6.0 + n, 50.5 + n, 610.0) for n in (1, 2, 3)],
    NVIDIA_SMI: [Sample(100.25 + n, 40.0 + n, 2520.0) for n in (1, 2, 3)],
}
SAVED = {
    "clean": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "byte order mark": lambda text: "\ufeff" + text,
    "no last line end": str.rstrip,
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "prompt above": lambda text: "$ nvidia-smi --query-gpu=power.draw --format=csv\n" + text,
    "no timestamps": lambda text: re.sub(r"(?m)^(timestamp,|\S+ [\d:.]+,?) ", "", text),
    "no units": lambda text: re.sub(r"mW| MHz| W\b", "", text),
}
both_formats = pytest.mark.parametrize("log", EXPECTED, ids=["tegrastats", "nvidia-smi"])


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8"):
        (tmp_path / "log").write_bytes(text.encode(encoding))
        return read_log(tmp_path / "log")

    return read_text


@both_formats
@pytest.mark.parametrize("form", SAVED)
def test_saved_forms_read_the_same(read, log, form):
    assert read(SAVED[form](log)) == EXPECTED[log]


@both_formats
@pytest.mark.parametrize("form", ["clean", "no units"])
def test_a_last_line_cut_anywhere_is_right_or_left_out(read, log, form):
    text = SAVED[form](log)
    for end in range(text.rindex("\n", 0, -1), len(text)):
        assert read(text[:end]) in (EXPECTED[log], EXPECTED[log][:-1]), text[:end]


def test_a_first_line_cut_anywhere_is_right_or_left_out(read):
    for start in range(TEGRASTATS.index("\n")):
        assert read(TEGRASTATS[start:]) in (EXPECTED[TEGRASTATS], EXPECTED[TEGRASTATS][1:])


@both_formats
def test_an_appended_log_reads_through(read, log):
    assert read(log * 2) == EXPECTED[log] * 2


def test_missing_values_are_unknown_and_only_real_throttling_counts(read):
    header = "power.draw [W], temperature.gpu, power.limit [W], clocks_event_reasons.active\n"
    assert read(header + "[N/A], 40, 450.00 W, 0x0001\n9.50 W, [Not Supported], [N/A], 0x0020\n") == [
        Sample(temp_c=40.0, mode="450W", throttled=False),
        Sample(power_w=9.5, throttled=True),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no sensor readings"),
        (NVIDIA_SMI.removeprefix(HEADER), "noheader"),
        ("power.draw [W], temperature.gpu\n[N/A], [N/A]\n", "no power or temperature"),
        ("index, power.draw [W]\n0, 50.00\n1, 300.00\n", "several GPUs"),
        ("temperature.gpu;power.draw [W]\n40;50,81\n", "line 2: power.draw is '50,81'"),
        (NVIDIA_SMI.replace("42, ", ""), "line 3 has 3 fields"),
    ],
)
def test_an_unreadable_log_names_the_cause(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


def test_an_unreadable_file_names_the_cause(read, tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_log(tmp_path / "absent")
    with pytest.raises(InputError, match="UTF-8"):
        read(NVIDIA_SMI, "utf-16")


def test_a_replayed_sensor_fails_at_the_end_of_its_log(read, tmp_path):
    samples = read(TEGRASTATS)
    sensor = ReplaySensor(tmp_path / "log")
    assert [sensor.read() for _ in samples] == samples
    with pytest.raises(EngineError, match="ended"):
        sensor.read()


@pytest.mark.parametrize(
    ("name", "count", "first", "peak_w"),
    [
        ("orin_nano_jp6_trt_100ms.log", 661, Sample(5.971, 49.593, 1018.0), 21.7),
        ("orin_nano_jp6_stress.log", 2400, Sample(7.137, 59.218, 1015.0), 15.1),
        ("rtx4090_step_nvidia_smi.csv", 2311, Sample(50.81, 40.0, 2520.0), 391.79),
    ],
)
def test_recorded_logs_replay(data_dir, read, capsys, name, count, first, peak_w):
    path = data_dir / "telemetry" / name
    samples = read_log(path)
    assert (len(samples), samples[0]) == (count, first)
    assert max(sample.power_w for sample in samples) == pytest.approx(peak_w, rel=0.005)
    for form, save in SAVED.items():
        assert read(save(path.read_text())) == samples, form
    power(replay=path, count=1, as_json=True)
    assert json.loads(capsys.readouterr().out)["power_w"] == first.power_w


@pytest.mark.parametrize("name", ["orin_nano_frames_100hz_dvfs.csv", "orin_nano_latency_vs_clock.csv"])
def test_recorded_latency_tables_are_no_sensor_logs(data_dir, name):
    with pytest.raises(InputError, match="no sensor readings"):
        read_log(data_dir / "telemetry" / name)
