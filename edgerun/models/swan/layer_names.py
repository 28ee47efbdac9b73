"""The 20 gated layers, as the controller orders them and as a frame's route names them."""

LIDAR_LAYERS = 8
CAMERA_LAYERS = 12
LAYER_NAMES = (*(f"lidar_{i}" for i in range(LIDAR_LAYERS)), *(f"camera_{i}" for i in range(CAMERA_LAYERS)))
LAYER_BUDGETS = (4, 6, 8, 10, 12, 14, 16)
