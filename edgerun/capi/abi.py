"""The types of edgerun.h and shim.h, for ctypes. A test compares each field's offset with the compiler's."""

from ctypes import POINTER, Structure, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p
from enum import IntEnum

ERROR_BYTES = 2048
NO_RESULT, RUNNING, FINISHED = range(3)


class Status(IntEnum):
    OK = 0
    INPUT = 1
    BUNDLE = 2
    ENGINE = 3
    CHECK = 4
    TIMEOUT = 5
    CONTEXT_LOST = 6
    PYTHON = 7
    INTERNAL = 8


class Operation(IntEnum):
    OPEN = 0
    CLOSE = 1
    LAUNCH = 2
    WAIT = 3
    RUN = 4
    ROUTE = 5
    RESET = 6


TEXT_OPTIONS = ("engine", "dispatch", "precision", "device", "profile", "record")
NUMBER_OPTIONS = ("deadline_ms", "power_cap_w", "temp_limit_c", "rate_hz", "min_budget")
CHOICES = ("engine", "precision", "dispatch", "device")


class Options(Structure):
    _fields_ = (
        ("size", c_size_t),
        *((name, c_char_p) for name in TEXT_OPTIONS),
        *((name, c_double) for name in NUMBER_OPTIONS),
        ("strict", c_int),
    )


class Tensor(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_char_p),
        ("shape", POINTER(c_int64)),
        ("rank", c_size_t),
        ("bytes", c_size_t),
        ("row_bytes", c_size_t),
        ("persistent", c_int),
    )


class Info(Structure):
    _fields_ = (
        *((name, c_char_p) for name in CHOICES),
        ("inputs", POINTER(Tensor)),
        ("outputs", POINTER(Tensor)),
        ("budgets", POINTER(c_double)),
        ("input_count", c_size_t),
        ("output_count", c_size_t),
        ("budget_count", c_size_t),
        ("on_gpu", c_int),
    )


class LaunchOptions(Structure):
    _fields_ = (("size", c_size_t), ("budget", POINTER(c_double)), ("arrived_ns", c_int64), ("stream", c_void_p))


class Frame(Structure):
    _fields_ = (
        ("budget", c_double),
        ("latency_ms", c_double),
        ("waited_ms", c_double),
        ("reason", c_char_p),
        ("cut_count", c_int),
        ("state_advanced", c_int),
        ("reserved", c_int64 * 4),
    )


class Decision(Structure):
    _fields_ = (("name", c_char_p), ("value", c_int64), ("cut", c_int))


class Port(Structure):
    _fields_ = (("host", c_void_p), ("device", c_void_p), ("bytes", c_size_t), ("set", c_int), ("on_host", c_int))


class Shared(Structure):
    """`struct edgerun_runtime`, up to the shim's own fields."""

    _fields_ = (
        ("bundle", c_char_p),
        ("options", Options),
        ("launch", LaunchOptions),
        ("timeout_ms", c_double),
        ("error", c_void_p),
        ("status", c_int),
        ("phase", c_int),
        ("info", Info),
        ("inputs", POINTER(Port)),
        ("outputs", POINTER(Port)),
        ("frame", Frame),
        ("route", POINTER(Decision)),
        ("route_count", c_size_t),
    )
