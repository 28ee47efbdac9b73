// Merges the latest LiDAR sweeps into the cloud that SWAN takes.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <utility>
#include <vector>

struct Point {
    float x, y, z, intensity;
    float lag_s;  // how much older than the newest sweep; a driver puts the ring number here
};

using Vector = std::array<double, 3>;

// From the LiDAR's frame to the world's. Doubles, because a map's coordinates are large.
struct Pose {
    std::array<Vector, 3> rotation;
    Vector position_m;

    Vector to_world(const Vector &local) const {
        Vector world = position_m;
        for (int row = 0; row < 3; row++)
            for (int column = 0; column < 3; column++) world[row] += rotation[row][column] * local[column];
        return world;
    }

    Vector to_local(const Vector &world) const {
        Vector local{};
        for (int row = 0; row < 3; row++)
            for (int column = 0; column < 3; column++)
                local[column] += rotation[row][column] * (world[row] - position_m[row]);
        return local;
    }
};

struct Sweep {
    int64_t time_ns;
    Pose pose;
    std::vector<Point> points;
};

class SweepMerger {
public:
    SweepMerger(size_t max_sweeps, size_t max_points) : max_sweeps_(max_sweeps), max_points_(max_points) {
        merged_.reserve(max_points);
    }

    // The cloud in this sweep's frame, newest points first: what exceeds the capacity is the oldest.
    const std::vector<Point> &add(Sweep sweep) {
        sweeps_.push_front(std::move(sweep));
        if (sweeps_.size() > max_sweeps_) sweeps_.pop_back();
        const Sweep &newest = sweeps_.front();
        merged_.clear();
        for (const Sweep &earlier : sweeps_) {
            const float lag_s = float(newest.time_ns - earlier.time_ns) * 1e-9f;
            for (const Point &point : earlier.points) {
                if (merged_.size() == max_points_) return merged_;
                const Vector moved = newest.pose.to_local(earlier.pose.to_world({point.x, point.y, point.z}));
                merged_.push_back({float(moved[0]), float(moved[1]), float(moved[2]), point.intensity, lag_s});
            }
        }
        return merged_;
    }

private:
    size_t max_sweeps_, max_points_;
    std::deque<Sweep> sweeps_;
    std::vector<Point> merged_;
};
