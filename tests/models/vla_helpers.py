import csv

from helpers import eager
from PIL import Image

from edgerun.models.vla.drives import simulated_drive
from edgerun.models.vla.exporting import initial_state
from edgerun.models.vla.frame import STATE, VlaFrame


class EagerRuntime:
    """The model in PyTorch, carrying its own state from frame to frame."""

    def __init__(self, model):
        self.frame, self.state = VlaFrame(model), initial_state(model.config)

    def run(self, inputs, budget):
        outputs = eager(self.frame, inputs, budget=budget, **self.state)
        self.state = {name: outputs[source] for name, source in STATE.items()}
        return outputs


def write_drive(folder, config, frames, *, origin_m=0.0, start_s=0.0, encoding="utf-8"):
    """The first frames of a simulated drive, as a user's log. Returns that drive."""
    drive = simulated_drive(config, 0, 0)
    folder.mkdir(parents=True)
    with (folder / "frames.csv").open("w", encoding=encoding, newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "time_s", "x_m", "y_m", "yaw_rad", "speed_m_s", "explanation"])
        for index in range(frames):
            inputs = drive.inputs(index)
            Image.fromarray(inputs["image"]).save(folder / f"{index}.png")
            x_m, y_m, yaw = inputs["pose"].tolist()
            place = [start_s + inputs["time_ns"] / 1e9, origin_m + x_m, origin_m + y_m, yaw]
            table.writerow([f"{index}.png", *place, inputs["speed_m_s"], drive.explanations[index]])
    return drive
