// Stand-ins for a vehicle's drivers: a LiDAR that drives over flat ground, and cameras spread evenly around it.
#pragma once

#include <cmath>

#include "sweeps.hpp"

inline Sweep read_lidar(int64_t time_ns) {
    constexpr int rings = 16, columns = 128;
    constexpr float height_m = 1.8f;
    constexpr double speed_m_s = 5;
    Sweep sweep{time_ns, {{{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}}, {speed_m_s * double(time_ns) * 1e-9, 0, 0}}, {}};
    for (int ring = 0; ring < rings; ring++) {
        for (int column = 0; column < columns; column++) {
            const float range_m = float(3 + ring), azimuth = float(2 * M_PI * column / columns);
            sweep.points.push_back({range_m * std::cos(azimuth), range_m * std::sin(azimuth), -height_m, 10, float(ring)});
        }
    }
    return sweep;
}

// For each camera, the 4x4 matrix from a LiDAR point to (u * depth, v * depth, depth, 1). Each sees 90 degrees.
inline std::vector<float> read_calibration(int64_t cameras, int64_t height, int64_t width) {
    std::vector<float> matrices;
    const float u = float(width) / 2, v = float(height) / 2, focal = u;
    for (int64_t camera = 0; camera < cameras; camera++) {
        const float yaw = float(2 * M_PI * double(camera) / double(cameras)), c = std::cos(yaw), s = std::sin(yaw);
        matrices.insert(matrices.end(), {u * c + focal * s, u * s - focal * c, 0, 0});
        matrices.insert(matrices.end(), {v * c, v * s, -focal, 0});
        matrices.insert(matrices.end(), {c, s, 0, 0});
        matrices.insert(matrices.end(), {0, 0, 0, 1});
    }
    return matrices;
}
