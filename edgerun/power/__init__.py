"""Sensors, the governor and the per-frame record. `governor.py` shows how a frame loop uses them."""

from edgerun.power.detect import open_sensor
from edgerun.power.governor import Governor, State
from edgerun.power.replay import ReplaySensor, read_log
from edgerun.power.sample import Sample, Sensor, fresh
from edgerun.power.sampler import Sampler
from edgerun.power.terms import Calibration, Decision, Limits, Observation, Reason

__all__ = [
    "Calibration",
    "Decision",
    "Governor",
    "Limits",
    "Observation",
    "Reason",
    "ReplaySensor",
    "Sample",
    "Sampler",
    "Sensor",
    "State",
    "fresh",
    "open_sensor",
    "read_log",
]
