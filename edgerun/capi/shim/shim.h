/* What the shim's files share with each other, and with the runtime. abi.py mirrors these types. */
#ifndef EDGERUN_SHIM_H
#define EDGERUN_SHIM_H

#include <pthread.h>

#include "edgerun.h"

#define ERROR_BYTES 2048

typedef enum operation { OPEN, CLOSE, LAUNCH, WAIT, RUN, ROUTE, RESET } operation;

typedef enum phase { NO_RESULT, RUNNING, FINISHED } phase;

/* One input or output. The shim copies to and from `host` itself, so that a frame takes the GIL once. */
typedef struct port {
    void *host;
    const void *device; /* the caller's memory for the next frame, or NULL */
    size_t bytes;       /* how much was set */
    int set;            /* for the next frame */
    int on_host;        /* an output of the last frame that did not go to the caller's device memory */
} port;

struct edgerun_runtime {
    /* An operation's arguments. */
    const char *bundle;
    edgerun_options options;
    edgerun_launch_options launch;
    double timeout_ms;
    char *error;
    /* What the runtime fills. It owns all that these point to. */
    edgerun_status status;
    phase phase;
    edgerun_info info;
    port *inputs, *outputs;
    edgerun_frame frame;
    const edgerun_decision *route;
    size_t route_count;
    /* The shim's own, and so last. */
    pthread_mutex_t lock;
};

/* report.c */
char *error_buffer(void);
edgerun_status fail(edgerun_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
void emit_log(int level, const char *message);

/* interpreter.c */
edgerun_status attach_interpreter(void);
edgerun_status perform(edgerun_runtime *runtime, operation what);

/* runtime.c: takes the runtime's lock, and gives it back. */
edgerun_status enter(edgerun_runtime *runtime);
edgerun_status leave(edgerun_runtime *runtime, edgerun_status status);
edgerun_status require_result(const edgerun_runtime *runtime);

#define REQUIRE(pointer) \
    if (!(pointer)) return fail(EDGERUN_ERROR_INPUT, "the argument `" #pointer "` is NULL")

#endif
