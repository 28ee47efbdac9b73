/* Inputs and outputs by name. These only move bytes, so they never wait for the interpreter. */
#include <stdio.h>
#include <string.h>

#include "shim.h"

typedef enum side { INPUT, OUTPUT } side;

static const char *const side_names[] = {"input", "output"};

static void fail_unknown(side which, const char *name, const edgerun_tensor *tensors, size_t count) {
    char known[ERROR_BYTES / 2] = "none";
    for (size_t i = 0, used = 0; i < count && used < sizeof known; i++)
        used += (size_t)snprintf(known + used, sizeof known - used, "%s%s", i ? ", " : "", tensors[i].name);
    fail(EDGERUN_ERROR_INPUT, "there is no %s '%s'; the model has %s", side_names[which], name, known);
}

static edgerun_status check_size(side which, const edgerun_tensor *tensor, size_t bytes) {
    if (tensor->row_bytes ? bytes <= tensor->bytes && bytes % tensor->row_bytes == 0 : bytes == tensor->bytes)
        return EDGERUN_OK;
    if (tensor->row_bytes)
        return fail(EDGERUN_ERROR_INPUT, "input '%s' takes up to %zu rows of %zu bytes (%s), but was given %zu bytes",
                    tensor->name, tensor->bytes / tensor->row_bytes, tensor->row_bytes, tensor->dtype, bytes);
    return fail(EDGERUN_ERROR_INPUT, "%s '%s' has %zu bytes (%s), but was given %zu", side_names[which], tensor->name,
                tensor->bytes, tensor->dtype, bytes);
}

/* The port of that name, if it fits `bytes`. Otherwise NULL, with the error set. */
static port *find_port(edgerun_runtime *runtime, side which, const char *name, size_t bytes) {
    const edgerun_tensor *tensors = which == INPUT ? runtime->info.inputs : runtime->info.outputs;
    size_t count = which == INPUT ? runtime->info.input_count : runtime->info.output_count;
    port *ports = which == INPUT ? runtime->inputs : runtime->outputs;
    for (size_t i = 0; i < count; i++)
        if (!strcmp(tensors[i].name, name)) return check_size(which, &tensors[i], bytes) ? NULL : &ports[i];
    fail_unknown(which, name, tensors, count);
    return NULL;
}

static edgerun_status set_port(edgerun_runtime *runtime, side which, const char *name, const void *data, size_t bytes,
                               int on_device) {
    REQUIRE(runtime);
    REQUIRE(name);
    if (bytes) REQUIRE(data);
    if (on_device && !runtime->info.on_gpu)
        return fail(EDGERUN_ERROR_INPUT, "device memory was given for '%s', but this runtime is on the CPU", name);
    if (enter(runtime)) return EDGERUN_ERROR_INPUT;
    /* The GPU may still be reading the host's copy. */
    if (runtime->phase == RUNNING) return leave(runtime, require_result(runtime));
    port *found = find_port(runtime, which, name, bytes);
    if (!found) return leave(runtime, EDGERUN_ERROR_INPUT);
    if (!on_device && bytes) memcpy(found->host, data, bytes);
    found->device = on_device ? data : NULL;
    found->bytes = bytes;
    found->set = 1;
    return leave(runtime, EDGERUN_OK);
}

edgerun_status edgerun_set_input(edgerun_runtime *runtime, const char *name, const void *data, size_t bytes) {
    return set_port(runtime, INPUT, name, data, bytes, 0);
}

edgerun_status edgerun_set_device_input(edgerun_runtime *runtime, const char *name, const void *data, size_t bytes) {
    return set_port(runtime, INPUT, name, data, bytes, 1);
}

edgerun_status edgerun_set_device_output(edgerun_runtime *runtime, const char *name, void *data, size_t bytes) {
    return set_port(runtime, OUTPUT, name, data, bytes, 1);
}

edgerun_status edgerun_get_output(edgerun_runtime *runtime, const char *name, void *data, size_t bytes) {
    REQUIRE(runtime);
    REQUIRE(name);
    if (bytes) REQUIRE(data);
    if (enter(runtime)) return EDGERUN_ERROR_INPUT;
    const port *found = find_port(runtime, OUTPUT, name, bytes);
    if (!found || require_result(runtime)) return leave(runtime, EDGERUN_ERROR_INPUT);
    if (!found->on_host)
        return leave(runtime, fail(EDGERUN_ERROR_INPUT, "output '%s' went to the device memory given for it", name));
    if (bytes) memcpy(data, found->host, bytes);
    return leave(runtime, EDGERUN_OK);
}
