// A handle that closes its runtime, and turns statuses into exceptions.
#pragma once

#include <edgerun.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

struct EdgerunError : std::runtime_error {
    explicit EdgerunError(edgerun_status status) : std::runtime_error(edgerun_last_error()), status(status) {}
    edgerun_status status;
};

class Runtime {
public:
    Runtime(const char *bundle, const edgerun_options &options) {
        edgerun_runtime *opened;
        check(edgerun_open(bundle, &options, &opened));
        handle_.reset(opened);
        check(edgerun_get_info(opened, &info_));
    }

    const edgerun_tensor &input(const std::string &name) const { return find(info_->inputs, info_->input_count, name); }

    template <typename T>
    void set_input(const char *name, const T *items, size_t count) {
        check(edgerun_set_input(handle_.get(), name, items, count * sizeof(T)));
    }

    void launch(const edgerun_launch_options &options) { check(edgerun_launch(handle_.get(), &options)); }

    edgerun_frame wait(double timeout_ms) {
        edgerun_frame frame;
        check(edgerun_wait(handle_.get(), timeout_ms, &frame));
        return frame;
    }

    // Allocates on the first call only.
    template <typename T>
    void get_output(const char *name, std::vector<T> &items) {
        items.resize(find(info_->outputs, info_->output_count, name).bytes / sizeof(T));
        check(edgerun_get_output(handle_.get(), name, items.data(), items.size() * sizeof(T)));
    }

private:
    static void check(edgerun_status status) {
        if (status != EDGERUN_OK) throw EdgerunError(status);
    }

    static const edgerun_tensor &find(const edgerun_tensor *tensors, size_t count, const std::string &name) {
        for (size_t i = 0; i < count; i++)
            if (name == tensors[i].name) return tensors[i];
        throw std::runtime_error("the model has no tensor '" + name + "'");
    }

    std::unique_ptr<edgerun_runtime, decltype(&edgerun_close)> handle_{nullptr, edgerun_close};
    const edgerun_info *info_;
};
