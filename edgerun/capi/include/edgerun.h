/* edgerun's C interface, for C99 and C++11 or later. It needs no CUDA or Python headers.
 *
 *     cc main.c $(edgerun config --cflags --libs)
 *
 * Any thread may call any function. Calls on one runtime take turns, and separate runtimes run side by side.
 * Text is UTF-8. Tensors are dense and row-major, in the machine's byte order.
 */
#ifndef EDGERUN_H
#define EDGERUN_H

#include <stddef.h>
#include <stdint.h>

#define EDGERUN_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors, logs and the version ---- */

/* After any error but the last three, the runtime stays usable. */
typedef enum edgerun_status {
    EDGERUN_OK = 0,
    EDGERUN_ERROR_INPUT = 1,        /* an argument does not fit, or a call is out of order */
    EDGERUN_ERROR_BUNDLE = 2,       /* the bundle is missing, damaged or too new */
    EDGERUN_ERROR_ENGINE = 3,       /* an engine, a device or a sensor is unavailable or refuses */
    EDGERUN_ERROR_CHECK = 4,        /* the frame failed one of the model's checks, and has no outputs */
    EDGERUN_ERROR_TIMEOUT = 5,      /* the frame is still running: wait again */
    EDGERUN_ERROR_CONTEXT_LOST = 6, /* a fault ended the CUDA context: only a new process can use the GPU */
    EDGERUN_ERROR_PYTHON = 7,       /* the interpreter, or edgerun's package in it, cannot be used */
    EDGERUN_ERROR_INTERNAL = 8      /* anything else, such as running out of memory */
} edgerun_status;

/* The cause of this thread's latest error, or "". Valid until its next error. */
EDGERUN_API const char *edgerun_last_error(void);

/* Such as "0.1.0". */
EDGERUN_API const char *edgerun_version(void);

typedef enum edgerun_log_level {
    EDGERUN_LOG_INFO = 20,
    EDGERUN_LOG_WARNING = 30,
    EDGERUN_LOG_ERROR = 40
} edgerun_log_level;

/* Called from any thread, one at a time. It must not call edgerun. `message` lasts for the call. */
typedef void (*edgerun_log_callback)(edgerun_log_level level, const char *message, void *user);

/* For the whole process. Without a callback the library is silent. Once this returns, the old one is not called. */
EDGERUN_API void edgerun_set_log_callback(edgerun_log_callback callback /* or NULL */, void *user);

/* ---- Opening ---- */

typedef struct edgerun_runtime edgerun_runtime;

/* Zero the struct and set `size`. A field left at zero takes its default. */
typedef struct edgerun_options {
    size_t size;           /* sizeof(edgerun_options) */
    const char *engine;    /* "auto", "tensorrt", "tensorrt-rtx", "torch" or "onnxruntime" */
    const char *dispatch;  /* "auto", "graph" or "host" */
    const char *precision; /* "auto", "fp32" or "fp16" */
    const char *device;    /* "auto", "cpu", "cuda" or "cuda:N"; a GPU is used through its primary context */
    const char *profile;   /* a TOML file, or a name such as "orin-50w": the limits that are not given here */
    const char *record;    /* a JSON Lines file to replace, a line a frame; complete after edgerun_close */
    double deadline_ms;    /* from a frame's arrival; with any limit, the governor picks each frame's budget */
    double power_cap_w;
    double temp_limit_c;
    double rate_hz;
    double min_budget; /* the governor never goes below this one of the bundle's budgets */
    int strict;        /* never build or calibrate: fail if the bundle lacks something for this device */
} edgerun_options;

/* Loads a bundle, builds any engine that it lacks, and warms every branch. `*out` is NULL after an error. */
EDGERUN_API edgerun_status edgerun_open(const char *bundle, const edgerun_options *options /* or NULL */,
                                        edgerun_runtime **out);

/* Accepts NULL. Waits for a running frame. No other thread may be using the runtime. */
EDGERUN_API void edgerun_close(edgerun_runtime *runtime);

/* ---- What the model takes and gives ---- */

typedef struct edgerun_tensor {
    const char *name;
    const char *dtype;    /* as NumPy names it: "float32", "int64", "uint8", "bool" (one byte) and so on */
    const int64_t *shape; /* `rank` extents */
    size_t rank;
    size_t bytes;
    size_t row_bytes; /* not 0 for an input with a capacity: it takes any whole number of rows up to shape[0] */
    int persistent;   /* an input that keeps its value until it is set again */
} edgerun_tensor;

typedef struct edgerun_info {
    const char *engine, *precision, *dispatch, *device; /* what was chosen */
    const edgerun_tensor *inputs, *outputs;
    const double *budgets; /* cheapest first */
    size_t input_count, output_count, budget_count;
    int on_gpu;
} edgerun_info;

/* `*out` and all that it points to last until edgerun_close. */
EDGERUN_API edgerun_status edgerun_get_info(edgerun_runtime *runtime, const edgerun_info **out);

/* ---- Frames ---- */

/* Copies `data` for the next frame. Every frame needs each input set again, unless the input is persistent or a
 * closed gate leaves it unused. A launch that is refused keeps what was set. */
EDGERUN_API edgerun_status edgerun_set_input(edgerun_runtime *runtime, const char *name, const void *data,
                                             size_t bytes);

/* For the next frame, device memory to read an input from, or to write an output to. It must stay valid until that
 * frame has been waited for. */
EDGERUN_API edgerun_status edgerun_set_device_input(edgerun_runtime *runtime, const char *name,
                                                    const void *device_data, size_t bytes);
EDGERUN_API edgerun_status edgerun_set_device_output(edgerun_runtime *runtime, const char *name, void *device_data,
                                                     size_t bytes);

/* Zero the struct and set `size`. A field left at zero takes its default. */
typedef struct edgerun_launch_options {
    size_t size;          /* sizeof(edgerun_launch_options) */
    const double *budget; /* one of the bundle's; by default the governor's choice, or the largest without a limit */
    int64_t arrived_ns;   /* when the deadline began, on CLOCK_MONOTONIC; by default, now */
    void *stream;         /* a cudaStream_t or CUstream: the frame follows the work already in it, and later work in
                             it follows the frame. For the default stream, pass cudaStreamLegacy. */
} edgerun_launch_options;

typedef struct edgerun_frame {
    double budget;      /* 0 if the model has none */
    double latency_ms;  /* from the frame's arrival until its outputs were ready */
    double waited_ms;   /* the part of that before its launch */
    const char *reason; /* why the budget was no larger, such as "deadline"; lasts until edgerun_close */
    int cut_count;      /* gates that the deadline guard closed */
    int state_advanced; /* 0 where the next state was not finite, so that the old one stays */
    int64_t reserved[4];
} edgerun_frame;

/* Starts a frame. Under graph dispatch it returns at once; under host dispatch it does the work. */
EDGERUN_API edgerun_status edgerun_launch(edgerun_runtime *runtime, const edgerun_launch_options *options /* or NULL */);

#define EDGERUN_FOREVER (-1.0)

/* Waits for the launched frame. A timeout of 0 only asks, and a negative one never ends. */
EDGERUN_API edgerun_status edgerun_wait(edgerun_runtime *runtime, double timeout_ms, edgerun_frame *info /* or NULL */);

/* edgerun_launch with no options, then edgerun_wait for as long as it takes. */
EDGERUN_API edgerun_status edgerun_run(edgerun_runtime *runtime, edgerun_frame *info /* or NULL */);

/* Copies an output of the frame that just ended, until the next launch. `bytes` is the tensor's exact size. */
EDGERUN_API edgerun_status edgerun_get_output(edgerun_runtime *runtime, const char *name, void *data, size_t bytes);

typedef struct edgerun_decision {
    const char *name;
    int64_t value; /* a gate or a loop: the times it ran; a switch: its index; a pruning: its bucket size */
    int cut;       /* the deadline guard closed this gate */
} edgerun_decision;

/* The route of the frame that just ended. The array lasts until the next launch. */
EDGERUN_API edgerun_status edgerun_get_route(edgerun_runtime *runtime, const edgerun_decision **out, size_t *count);

/* Puts the model's memory across frames back to its initial value. */
EDGERUN_API edgerun_status edgerun_reset(edgerun_runtime *runtime);

#ifdef __cplusplus
}
#endif
#endif
