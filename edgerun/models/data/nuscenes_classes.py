"""The classes of the nuScenes detection task, and what its rules say about each."""

# How far from the vehicle each class is scored, in the order of SWAN's outputs.
RANGES_M = {
    "car": 50,
    "truck": 50,
    "construction_vehicle": 50,
    "bus": 50,
    "trailer": 50,
    "barrier": 30,
    "motorcycle": 40,
    "bicycle": 40,
    "pedestrian": 40,
    "traffic_cone": 30,
}
CLASSES = tuple(RANGES_M)
MOVING_M_S = 0.2

CATEGORIES = {
    **{f"vehicle.{name}": name for name in ("car", "truck", "trailer", "motorcycle", "bicycle")},
    **{
        f"human.pedestrian.{kind}": "pedestrian" for kind in ("adult", "child", "construction_worker", "police_officer")
    },
    "vehicle.construction": "construction_vehicle",
    "vehicle.bus.bendy": "bus",
    "vehicle.bus.rigid": "bus",
    "movable_object.barrier": "barrier",
    "movable_object.trafficcone": "traffic_cone",
}


def likely_attribute(name: str, speed_m_s: float) -> str:
    """The detector predicts no attribute, so it follows from class and speed."""
    moving = speed_m_s > MOVING_M_S
    if name in ("barrier", "traffic_cone") or name not in CLASSES:
        return ""
    if name in ("bicycle", "motorcycle"):
        return "cycle.with_rider" if moving else "cycle.without_rider"
    if name == "pedestrian":
        return "pedestrian.moving" if moving else "pedestrian.standing"
    return "vehicle.moving" if moving else "vehicle.parked"
