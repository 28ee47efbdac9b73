import pytest

from edgerun.errors import InputError
from edgerun.profile import Profile, load_profile, profile_names


def test_shipped_profiles_load_by_name():
    profiles = {name: load_profile(name) for name in profile_names()}
    modes = {name: profile.mode for name, profile in profiles.items()}
    assert modes == {"orin-30w": "MODE_30W", "orin-50w": "MODE_50W", "orin-maxn": "MAXN", "rtx4090": None}
    assert all(profile.deadline_ms <= 1000 / profile.rate_hz for profile in profiles.values())


def test_a_file_saved_on_windows_loads_by_path(tmp_path):
    (tmp_path / "car.toml").write_bytes(b'\xef\xbb\xbfprecision = "fp32"\r\ndeadline_ms = 33\r\n')
    assert load_profile(tmp_path / "car.toml") == Profile(precision="fp32", deadline_ms=33.0)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"deadline = 5", "unknown field `deadline`.*deadline_ms"),
        (b"deadline_ms = 0", r"\$.deadline_ms"),
        (b"rate_hz = nan", r"\$.rate_hz"),
        (b"rate_hz = inf", r"\$.rate_hz"),
        (b"power_cap_w = true", r"\$.power_cap_w"),
        (b'power_cap_w = "30W"', r"\$.power_cap_w"),
        (b"temp_limit_c = 90000", r"\$.temp_limit_c"),
        (b'precision = "fp64"', r"\$.precision"),
        (b'mode = ""', r"\$.mode"),
        (b"mode = MAXN", "not valid TOML.*line 1"),
        ("rate_hz = 5".encode("utf-16"), "UTF-8"),
        (b"", "sets nothing"),
    ],
)
def test_a_bad_profile_names_the_cause(tmp_path, content, cause):
    (tmp_path / "bad.toml").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        load_profile(tmp_path / "bad.toml")


def test_an_unknown_name_lists_the_shipped_ones():
    with pytest.raises(InputError, match="orin-30w, orin-50w, orin-maxn, rtx4090"):
        load_profile("orin")
