/* The C side of capi_latency.py, which describes the two measurements.
 *
 *     driver blocks BUNDLE INPUTS
 *     driver tail SECONDS RECORD PYTHON_CODE BUNDLE INPUTS SECOND_BUNDLE SECOND_INPUTS
 *
 * INPUTS is a folder with each input's bytes, in files named 0, 1 and so on. Each frame prints a line.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <edgerun.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { MAX_TENSORS = 64, PERIOD_NS = 1000000 };

typedef struct model {
    edgerun_runtime *runtime;
    const edgerun_info *info;
    void *inputs[MAX_TENSORS], *outputs[MAX_TENSORS];
    size_t input_bytes[MAX_TENSORS];
} model;

static atomic_bool stopping;
static atomic_int second_statistics = -1;

static void require(int ok) {
    if (!ok) exit((fprintf(stderr, "the driver failed: %s\n", edgerun_last_error()), 1));
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static model open_model(const char *bundle, const char *folder, const edgerun_options *options) {
    model m;
    require(!edgerun_open(bundle, options, &m.runtime) && !edgerun_get_info(m.runtime, &m.info));
    require(m.info->input_count <= MAX_TENSORS && m.info->output_count <= MAX_TENSORS);
    for (size_t i = 0; i < m.info->input_count; i++) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%zu", folder, i);
        FILE *file = fopen(path, "rb");
        require(file && (m.inputs[i] = malloc(m.info->inputs[i].bytes)));
        m.input_bytes[i] = fread(m.inputs[i], 1, m.info->inputs[i].bytes, file);
        fclose(file);
    }
    for (size_t i = 0; i < m.info->output_count; i++) m.outputs[i] = malloc(m.info->outputs[i].bytes);
    return m;
}

static void time_frame(model *m, const char *label) {
    edgerun_frame frame;
    int64_t began_ns = now_ns();
    for (size_t i = 0; i < m->info->input_count; i++)
        require(!edgerun_set_input(m->runtime, m->info->inputs[i].name, m->inputs[i], m->input_bytes[i]));
    require(!edgerun_run(m->runtime, &frame));
    for (size_t i = 0; i < m->info->output_count; i++)
        require(!edgerun_get_output(m->runtime, m->info->outputs[i].name, m->outputs[i], m->info->outputs[i].bytes));
    double whole_us = (double)(now_ns() - began_ns) / 1e3;
    printf("%s %.2f %.2f\n", label, whole_us, whole_us - frame.latency_ms * 1e3);
}

static int open_scheduler_statistics(void) {
    int file = open("/proc/thread-self/schedstat", O_RDONLY);
    require(file >= 0);
    return file;
}

/* How long that thread has been ready to run without a core. */
static int64_t queued_ns(int statistics) {
    char text[128] = {0};
    int64_t total_ns;
    require(pread(statistics, text, sizeof text - 1, 0) > 0 && sscanf(text, "%*d %" SCNd64, &total_ns) == 1);
    return total_ns;
}

static void *run_back_to_back(void *m) {
    second_statistics = open_scheduler_statistics();
    while (!stopping) time_frame(m, "second");
    return NULL;
}

static void run_python(const char *code) {
    int (*ensure)(void) = dlsym(RTLD_DEFAULT, "PyGILState_Ensure");
    int (*run)(const char *, void *) = dlsym(RTLD_DEFAULT, "PyRun_SimpleStringFlags");
    void (*release)(int) = dlsym(RTLD_DEFAULT, "PyGILState_Release");
    int state = ensure();
    require(!run(code, NULL));
    release(state);
}

static void tail(char **arguments) {
    edgerun_close(open_model(arguments[3], arguments[4], NULL).runtime); /* starts the interpreter */
    run_python(arguments[2]);
    edgerun_options options = {.size = sizeof options, .deadline_ms = 1000, .power_cap_w = 60};
    model second = open_model(arguments[5], arguments[6], &options);
    options.record = arguments[1];
    model first = open_model(arguments[3], arguments[4], &options);
    pthread_t thread;
    require(!pthread_create(&thread, NULL, run_back_to_back, &second));
    const struct timespec pause = {0, PERIOD_NS};
    int statistics = open_scheduler_statistics();
    while (second_statistics < 0) nanosleep(&pause, NULL);
    for (int64_t end_ns = now_ns() + atoll(arguments[0]) * 1000000000; now_ns() < end_ns;) {
        nanosleep(&pause, NULL);
        int64_t before_ns = queued_ns(statistics) + queued_ns(second_statistics);
        time_frame(&first, "first");
        printf("queued %.2f\n", (double)(queued_ns(statistics) + queued_ns(second_statistics) - before_ns) / 1e3);
    }
    stopping = 1;
    pthread_join(thread, NULL);
    edgerun_close(first.runtime);
    edgerun_close(second.runtime);
}

/* Runs as many frames as each line of stdin asks for. */
static void blocks(char **arguments) {
    model m = open_model(arguments[0], arguments[1], NULL);
    for (int count; scanf("%d", &count) == 1; fflush(stdout))
        while (count--) time_frame(&m, "c");
    edgerun_close(m.runtime);
}

int main(int argc, char **argv) {
    require(argc == 4 || argc == 9);
    (strcmp(argv[1], "tail") ? blocks : tail)(argv + 2);
    return 0;
}
