"""Deployment profiles: the precision, rate and limits for one device, as a TOML file."""

import os
import sys
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from edgerun.errors import InputError
from edgerun.files import read_text

_SHIPPED = Path(__file__).parent / "profiles"
_Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A key that is left out is None: no limit, or the default. An unknown key is refused, lest a typo drop a limit."""

    precision: Literal["fp32", "fp16"] | None = None
    rate_hz: _Positive | None = None
    deadline_ms: _Positive | None = None
    power_cap_w: _Positive | None = None
    temp_limit_c: Annotated[float, msgspec.Meta(gt=0, le=125)] | None = None
    mode: Annotated[str, msgspec.Meta(min_length=1)] | None = None  # the power mode expected; edgerun never sets one


def profile_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


def load_profile(source: str | Path) -> Profile:
    """Reads a shipped profile by name, such as `orin-50w`, or any other by its path."""
    path = _SHIPPED / f"{source}.toml" if str(source) in profile_names() else Path(source)
    if not os.path.lexists(path):
        raise InputError(
            f"cannot read profile {source}: no such file; the shipped ones are {', '.join(profile_names())}"
        )
    try:
        profile = msgspec.toml.decode(read_text(path), type=Profile)
    except msgspec.ValidationError as error:
        raise InputError(f"profile {source}: {error}; the keys are {', '.join(Profile.__struct_fields__)}") from error
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise InputError(f"profile {source} is not valid TOML: {error}") from error
    if profile == Profile():
        raise InputError(f"profile {source} sets nothing")
    return profile
