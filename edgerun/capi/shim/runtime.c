/* Opening, running and closing: each checks its pointers and hands the work to the runtime. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "shim.h"

edgerun_status enter(edgerun_runtime *runtime) {
    if (pthread_mutex_lock(&runtime->lock)) return fail(EDGERUN_ERROR_INPUT, "the log callback must not call edgerun");
    return EDGERUN_OK;
}

edgerun_status leave(edgerun_runtime *runtime, edgerun_status status) {
    pthread_mutex_unlock(&runtime->lock);
    return status;
}

edgerun_status require_result(const edgerun_runtime *runtime) {
    if (runtime->phase == FINISHED) return EDGERUN_OK;
    return fail(EDGERUN_ERROR_INPUT, runtime->phase == RUNNING ? "the frame is still running; wait for it first"
                                                               : "there is no result: no frame ran, or the last failed");
}

/* `given` is NULL, or a struct that begins with its size. */
static edgerun_status read_options(void *target, size_t bytes, const void *given, const char *type) {
    memset(target, 0, bytes);
    if (!given) return EDGERUN_OK;
    size_t size = *(const size_t *)given;
    if (size != bytes)
        return fail(EDGERUN_ERROR_INPUT, "the options' size is %zu; set it to sizeof(%s), which is %zu in edgerun %s",
                    size, type, bytes, edgerun_version());
    memcpy(target, given, bytes);
    return EDGERUN_OK;
}

edgerun_status edgerun_open(const char *bundle, const edgerun_options *options, edgerun_runtime **out) {
    REQUIRE(out);
    *out = NULL;
    REQUIRE(bundle);
    edgerun_runtime *runtime = malloc(sizeof *runtime);
    if (!runtime) return fail(EDGERUN_ERROR_INTERNAL, "out of memory");
    *runtime = (edgerun_runtime){.bundle = bundle, .lock = PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP};
    edgerun_status status = read_options(&runtime->options, sizeof *options, options, "edgerun_options");
    if (!status) status = attach_interpreter();
    if (!status) status = perform(runtime, OPEN);
    if (status)
        free(runtime);
    else
        *out = runtime;
    return status;
}

void edgerun_close(edgerun_runtime *runtime) {
    if (!runtime || enter(runtime)) return;
    if (leave(runtime, perform(runtime, CLOSE))) emit_log(EDGERUN_LOG_ERROR, edgerun_last_error());
    pthread_mutex_destroy(&runtime->lock);
    free(runtime);
}

edgerun_status edgerun_get_info(edgerun_runtime *runtime, const edgerun_info **out) {
    REQUIRE(runtime);
    REQUIRE(out);
    *out = &runtime->info;
    return EDGERUN_OK;
}

static edgerun_status frame_step(edgerun_runtime *runtime, operation what, const edgerun_launch_options *options,
                                 double timeout_ms, edgerun_frame *info) {
    if (enter(runtime)) return EDGERUN_ERROR_INPUT;
    runtime->timeout_ms = timeout_ms;
    edgerun_status status = read_options(&runtime->launch, sizeof *options, options, "edgerun_launch_options");
    if (!status) status = perform(runtime, what);
    if (!status && info) *info = runtime->frame;
    return leave(runtime, status);
}

edgerun_status edgerun_launch(edgerun_runtime *runtime, const edgerun_launch_options *options) {
    REQUIRE(runtime);
    return frame_step(runtime, LAUNCH, options, EDGERUN_FOREVER, NULL);
}

edgerun_status edgerun_wait(edgerun_runtime *runtime, double timeout_ms, edgerun_frame *info) {
    REQUIRE(runtime);
    if (isnan(timeout_ms)) return fail(EDGERUN_ERROR_INPUT, "the timeout is not a number");
    return frame_step(runtime, WAIT, NULL, timeout_ms, info);
}

edgerun_status edgerun_run(edgerun_runtime *runtime, edgerun_frame *info) {
    REQUIRE(runtime);
    return frame_step(runtime, RUN, NULL, EDGERUN_FOREVER, info);
}

edgerun_status edgerun_reset(edgerun_runtime *runtime) {
    REQUIRE(runtime);
    return frame_step(runtime, RESET, NULL, EDGERUN_FOREVER, NULL);
}

edgerun_status edgerun_get_route(edgerun_runtime *runtime, const edgerun_decision **out, size_t *count) {
    REQUIRE(runtime);
    REQUIRE(out);
    REQUIRE(count);
    if (enter(runtime)) return EDGERUN_ERROR_INPUT;
    edgerun_status status = require_result(runtime);
    if (!status) status = perform(runtime, ROUTE);
    *out = status ? NULL : runtime->route;
    *count = status ? 0 : runtime->route_count;
    return leave(runtime, status);
}
