"""The Scene-Adaptive VLA, on consecutive frames of a simulated drive, with a sentence for each."""

import numpy as np

from benchmarks.race.terms import Arrays, Workload, relative_error
from edgerun.models.vla.drives import simulated_drive
from edgerun.models.vla.exporting import export_arguments, switches
from edgerun.models.vla.loading import load_vla

_FIRST_FRAME = 20


def workload(name: str) -> Workload:
    """Each budget is spent in full, so that every entrant runs the same number of layers."""
    tiny = name == "vla-tiny"
    model = load_vla(name)
    config, drive = model.config, simulated_drive(model.config, 0, 0, training=False)
    positions = range(_FIRST_FRAME, _FIRST_FRAME + (16 if tiny else 2))
    frames = [drive.inputs(position) | switches(adaptive=False, explain=True) for position in positions]
    note = "Trained weights" if tiny else f"Random weights, whose sentences run to {config.max_new_tokens} tokens"
    note = f"{note}; {len(frames)} simulated frames, each explained"
    budgets: list[float] = [config.action_layers[action] for action in (0, 4, -1)]
    difference = _plans_and_words_difference if tiny else _plans_difference
    return Workload(name, note, export_arguments(model, frames[:1]), frames, budgets, difference, needs_autocast=True)


def _plans_difference(found: Arrays, expected: Arrays) -> float:
    """Random weights leave the best words nearly tied, so only the sentence's length is compared."""
    other_length = (found["explanation"] >= 0).sum() != (expected["explanation"] >= 0).sum()
    other_layers = (found["selected"] != expected["selected"]).any()
    errors = [relative_error(found[name], expected[name]) for name in ("route_m", "speed_m")]
    return float(np.max([other_length, other_layers, *errors]))


def _plans_and_words_difference(found: Arrays, expected: Arrays) -> float:
    other_words = (found["explanation"] != expected["explanation"]).any()
    return float(np.max([_plans_difference(found, expected), other_words]))
