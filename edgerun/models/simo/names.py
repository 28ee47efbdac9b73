"""The names that commands take, apart from anything that needs torch."""

METHOD_STAGES = {
    "simo": ("pretrain-lidar", "pretrain-camera", "align", "fuse", "drop"),
    "joint": ("joint",),
    "joint-drop": ("joint", "joint-drop"),
}
METHODS = tuple(METHOD_STAGES)
STAGES = tuple(dict.fromkeys(stage for stages in METHOD_STAGES.values() for stage in stages))

# Whether the ego has its LiDAR and its cameras, and whether the others have theirs.
CONDITIONS = {
    "both": ((True, True), (True, True)),
    "lidar": ((True, False), (True, False)),
    "camera": ((False, True), (False, True)),
    "lidar-ego": ((True, False), (False, True)),
    "camera-ego": ((False, True), (True, False)),
    "alone": ((True, True), (False, False)),
}
