// A paced loop that feeds SWAN, with each frame due before the next arrives. The governor picks the budgets.
//
//     c++ -std=c++17 sensor_loop.cpp $(edgerun config --cflags --libs) -o sensor_loop
//     ./sensor_loop swan-tiny.edgerun 100 10 [orin-50w]
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "made_up_sensors.hpp"
#include "runtime.hpp"
#include "sweeps.hpp"

using Clock = std::chrono::steady_clock;  // CLOCK_MONOTONIC on Linux, as edgerun's

constexpr size_t max_sweeps = 10;  // as many as the model was trained with
constexpr float min_score = 0.3f;
constexpr double hang_ms = 5000;

static void drive(Runtime &runtime, long frame_count, std::chrono::nanoseconds period) {
    const edgerun_tensor &cameras = runtime.input("images");
    const std::vector<uint8_t> images(cameras.bytes, 128);
    const std::vector<float> calibration = read_calibration(cameras.shape[0], cameras.shape[1], cameras.shape[2]);
    runtime.set_input("lidar2img", calibration.data(), calibration.size());  // persistent, so set once

    SweepMerger merger(max_sweeps, size_t(runtime.input("points").shape[0]));
    std::vector<float> scores;
    std::vector<uint8_t> valid;
    const bool present = true;
    Clock::time_point arrival = Clock::now();
    for (long index = 0; index < frame_count; index++, arrival += period) {
        // After an overrun, take the newest sweep: working through a backlog would make every frame late.
        while (arrival + period <= Clock::now()) arrival += period;
        std::this_thread::sleep_until(arrival);
        edgerun_launch_options launch{};
        launch.size = sizeof launch;
        launch.arrived_ns = std::chrono::nanoseconds(arrival.time_since_epoch()).count();

        const std::vector<Point> &points = merger.add(read_lidar(launch.arrived_ns));
        runtime.set_input("points", points.data(), points.size());
        runtime.set_input("images", images.data(), images.size());
        runtime.set_input("has_lidar", &present, 1);
        runtime.set_input("has_camera", &present, 1);
        try {
            runtime.launch(launch);
            // With a GPU, this thread is free here.
            const edgerun_frame frame = runtime.wait(hang_ms);
            runtime.get_output("scores", scores);
            runtime.get_output("valid", valid);
            int boxes = 0;
            for (size_t box = 0; box < scores.size(); box++) boxes += valid[box] && scores[box] >= min_score;
            std::printf("frame %ld: %zu points, %d boxes, budget %g (%s), %.1f ms\n", index, points.size(), boxes,
                        frame.budget, frame.reason, frame.latency_ms);
        } catch (const EdgerunError &error) {
            if (error.status != EDGERUN_ERROR_CHECK) throw;
            std::fprintf(stderr, "frame %ld was dropped: %s\n", index, error.what());
        }
    }
}

int main(int argc, char **argv) {
    const bool complete = argc == 4 || argc == 5;
    const long frame_count = complete ? std::atol(argv[2]) : 0;
    const double rate_hz = complete ? std::atof(argv[3]) : 0;
    if (frame_count <= 0 || !(rate_hz >= 0.01 && rate_hz <= 1000)) {
        std::fprintf(stderr, "usage: %s BUNDLE FRAMES RATE_HZ [PROFILE]\n", argv[0]);
        return 2;
    }
    edgerun_set_log_callback([](edgerun_log_level, const char *line, void *) { std::fprintf(stderr, "%s\n", line); },
                             nullptr);
    edgerun_options options{};
    options.size = sizeof options;
    options.rate_hz = rate_hz;
    options.deadline_ms = 1000 / rate_hz;
    options.profile = argc == 5 ? argv[4] : nullptr;
    try {
        Runtime runtime(argv[1], options);
        drive(runtime, frame_count, std::chrono::nanoseconds(int64_t(1e9 / rate_hz)));
    } catch (const std::exception &error) {
        std::fprintf(stderr, "error: %s\n", error.what());
        return 2;
    }
}
