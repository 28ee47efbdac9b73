"""SWAN: a camera and LiDAR detector that shares a layer budget between its sensors, skips layers and prunes tokens."""
