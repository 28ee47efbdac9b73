/* A host program that puts the library through one scenario, on conftest.py's bundle: guest SCENARIO BUNDLE [OTHER] */
#define _GNU_SOURCE
#include <edgerun.h>
#include <locale.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define EXPECT(condition) \
    if (!(condition)) exit((printf("line %d: %s (%s)\n", __LINE__, #condition, edgerun_last_error()), 1))
#define OK(call) EXPECT((call) == EDGERUN_OK)
#define FAILS(call, status, text) EXPECT((call) == EDGERUN_ERROR_##status && strstr(edgerun_last_error(), text))

static const char *bundle, *other;
static const float gain[2] = {1, 2};

static edgerun_runtime *open_bundle(double deadline_ms) {
    edgerun_runtime *runtime;
    edgerun_options options = {.size = sizeof options, .device = "cpu", .deadline_ms = deadline_ms};
    OK(edgerun_open(bundle, &options, &runtime));
    OK(edgerun_set_input(runtime, "gain", gain, sizeof gain));
    return runtime;
}

/* Two points that add up to (value, 3). */
static void set_inputs(edgerun_runtime *runtime, float value, int64_t pick) {
    const float points[2][2] = {{value, 1}, {0, 2}};
    OK(edgerun_set_input(runtime, "points", points, sizeof points));
    OK(edgerun_set_input(runtime, "pick", &pick, sizeof pick));
}

static int holds(edgerun_runtime *runtime, const char *name, float first, float second) {
    float found[2];
    OK(edgerun_get_output(runtime, name, found, sizeof found));
    return found[0] == first && found[1] == second;
}

static void good_frame(edgerun_runtime *runtime, float value) {
    set_inputs(runtime, value, 0);
    OK(edgerun_run(runtime, NULL));
    EXPECT(holds(runtime, "y", value * value, 36));
}

static void frames(void) {
    edgerun_runtime *runtime = open_bundle(0);
    const edgerun_info *info;
    OK(edgerun_get_info(runtime, &info));
    EXPECT(!strcmp(info->engine, "onnxruntime") && !strcmp(info->dispatch, "host") && !info->on_gpu);
    EXPECT(info->input_count == 3 && info->output_count == 5 && info->budget_count == 2 && info->budgets[1] == 2);
    const edgerun_tensor *points = &info->inputs[0];
    EXPECT(!strcmp(points->name, "points") && !strcmp(points->dtype, "float32") && !points->persistent);
    EXPECT(points->rank == 2 && points->shape[0] == 4 && points->bytes == 32 && points->row_bytes == 8);
    EXPECT(info->inputs[1].persistent && !info->inputs[1].row_bytes && info->inputs[2].rank == 0);

    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int64_t arrived_ns = now.tv_sec * 1000000000LL + now.tv_nsec - 50000000;
    edgerun_launch_options launch = {.size = sizeof launch, .budget = &info->budgets[0], .arrived_ns = arrived_ns};
    edgerun_frame frame;
    set_inputs(runtime, 5, 0);
    OK(edgerun_launch(runtime, &launch));
    OK(edgerun_wait(runtime, 0, &frame));
    EXPECT(frame.budget == 1 && !strcmp(frame.reason, "manual") && frame.state_advanced && !frame.cut_count);
    EXPECT(frame.waited_ms >= 50 && frame.latency_ms > frame.waited_ms && holds(runtime, "y", 5, 6));
    const edgerun_decision *route;
    size_t count;
    OK(edgerun_get_route(runtime, &route, &count));
    EXPECT(count == 1 && !strcmp(route->name, "square") && route->value == 0 && !route->cut);

    good_frame(runtime, 2);
    OK(edgerun_get_route(runtime, &route, &count));
    EXPECT(route->value == 1 && holds(runtime, "next_total", 7, 6));
    OK(edgerun_reset(runtime));
    good_frame(runtime, 4);
    const float next_gain[2] = {8, 9};
    OK(edgerun_set_input(runtime, "gain", next_gain, sizeof next_gain));
    EXPECT(holds(runtime, "next_total", 4, 3) && holds(runtime, "same_gain", 1, 2));

    set_inputs(runtime, 1, 0);
    OK(edgerun_set_input(runtime, "points", NULL, 0));
    OK(edgerun_run(runtime, NULL));
    EXPECT(holds(runtime, "y", 0, 0) && holds(runtime, "same_gain", 8, 9));
    edgerun_close(runtime);
}

static void bad_opening(void) {
    edgerun_runtime *runtime = (edgerun_runtime *)&runtime;
    FAILS(edgerun_open(NULL, NULL, &runtime), INPUT, "`bundle` is NULL");
    EXPECT(!runtime);
    FAILS(edgerun_open(bundle, NULL, NULL), INPUT, "`out` is NULL");
    FAILS(edgerun_open("/no/such/\xff", NULL, &runtime), BUNDLE, "no such path");
    FAILS(edgerun_open(other, NULL, &runtime), BUNDLE, "is damaged");
#define OPEN_WITH(...) edgerun_open(bundle, &(edgerun_options){.size = sizeof(edgerun_options), __VA_ARGS__}, &runtime)
    FAILS(edgerun_open(bundle, &(edgerun_options){0}, &runtime), INPUT, "sizeof(edgerun_options)");
    FAILS(OPEN_WITH(.engine = "steam"), INPUT, "no engine 'steam'");
    FAILS(OPEN_WITH(.deadline_ms = -1), INPUT, "deadline_ms must be a positive number");
    FAILS(OPEN_WITH(.power_cap_w = NAN), INPUT, "power_cap_w must be a positive number");
    FAILS(OPEN_WITH(.min_budget = 3), INPUT, "budget 3 is not offered");
    FAILS(OPEN_WITH(.profile = "orin-1w"), INPUT, "cannot read profile");
    FAILS(OPEN_WITH(.deadline_ms = 10, .strict = 1), ENGINE, "strict loading never calibrates");
    EXPECT(!runtime);
    edgerun_close(NULL);
    edgerun_close(open_bundle(0));
}

static void bad_calls(void) {
    edgerun_runtime *runtime = open_bundle(0);
    float data[16] = {0};
    char long_name[5000] = {0};
    memset(long_name, 'n', sizeof long_name - 1);
    const edgerun_decision *route;
    size_t count;
    FAILS(edgerun_get_output(runtime, "y", data, 8), INPUT, "no frame ran");
    FAILS(edgerun_get_route(runtime, &route, &count), INPUT, "no frame ran");
    FAILS(edgerun_wait(runtime, EDGERUN_FOREVER, NULL), INPUT, "no frame is running");
    good_frame(runtime, 1);
    FAILS(edgerun_run(runtime, NULL), INPUT, "is missing");
    EXPECT(holds(runtime, "y", 1, 36));

    set_inputs(runtime, 3, 0);
    FAILS(edgerun_run(NULL, NULL), INPUT, "`runtime` is NULL");
    FAILS(edgerun_launch(NULL, NULL), INPUT, "`runtime` is NULL");
    FAILS(edgerun_wait(NULL, 0, NULL), INPUT, "`runtime` is NULL");
    FAILS(edgerun_reset(NULL), INPUT, "`runtime` is NULL");
    FAILS(edgerun_get_info(runtime, NULL), INPUT, "`out` is NULL");
    FAILS(edgerun_get_route(runtime, &route, NULL), INPUT, "`count` is NULL");
    FAILS(edgerun_set_input(NULL, "gain", data, 8), INPUT, "`runtime` is NULL");
    FAILS(edgerun_set_input(runtime, NULL, data, 8), INPUT, "`name` is NULL");
    FAILS(edgerun_set_input(runtime, "gain", NULL, 8), INPUT, "`data` is NULL");
    FAILS(edgerun_set_input(runtime, "gain", data, 4), INPUT, "has 8 bytes (float32), but was given 4");
    FAILS(edgerun_set_input(runtime, "points", data, 12), INPUT, "up to 4 rows of 8 bytes");
    FAILS(edgerun_set_input(runtime, "points", data, 40), INPUT, "up to 4 rows of 8 bytes");
    FAILS(edgerun_set_input(runtime, "%s", data, 8), INPUT, "no input '%s'; the model has points, gain, pick");
    FAILS(edgerun_set_input(runtime, long_name, data, 8), INPUT, "there is no input");
    FAILS(edgerun_set_device_input(runtime, "gain", data, 8), INPUT, "on the CPU");
    FAILS(edgerun_get_output(runtime, "y", NULL, 8), INPUT, "`data` is NULL");
    FAILS(edgerun_get_output(runtime, "y", data, 64), INPUT, "has 8 bytes");
    FAILS(edgerun_get_output(runtime, "z", data, 8), INPUT, "no output 'z'");
    FAILS(edgerun_wait(runtime, NAN, NULL), INPUT, "not a number");
#define LAUNCH_WITH(...) \
    edgerun_launch(runtime, &(edgerun_launch_options){.size = sizeof(edgerun_launch_options), __VA_ARGS__})
    FAILS(edgerun_launch(runtime, &(edgerun_launch_options){0}), INPUT, "sizeof(edgerun_launch_options)");
    FAILS(LAUNCH_WITH(.budget = &(double){7}), INPUT, "budget 7 is not offered");
    FAILS(LAUNCH_WITH(.arrived_ns = INT64_MAX), INPUT, "arrived_ns");
    FAILS(LAUNCH_WITH(.stream = data), INPUT, "on the CPU");

    OK(edgerun_launch(runtime, NULL)); /* with what was set before all those errors */
    FAILS(edgerun_launch(runtime, NULL), INPUT, "already running");
    FAILS(edgerun_reset(runtime), INPUT, "already running");
    FAILS(edgerun_set_input(runtime, "gain", data, 8), INPUT, "still running");
    FAILS(edgerun_get_output(runtime, "y", data, 8), INPUT, "still running");
    OK(edgerun_wait(runtime, INFINITY, NULL));
    EXPECT(holds(runtime, "y", 9, 36));

    set_inputs(runtime, 100, 2);
    FAILS(edgerun_run(runtime, NULL), CHECK, "index");
    FAILS(edgerun_get_output(runtime, "y", data, 8), INPUT, "the last failed");
    good_frame(runtime, 2);
    EXPECT(holds(runtime, "next_total", 6, 9));
    set_inputs(runtime, 1, 0);
    OK(edgerun_launch(runtime, NULL));
    edgerun_close(runtime);
}

static void count_choices(edgerun_log_level level, const char *message, void *count) {
    *(int *)count += level == EDGERUN_LOG_INFO && strstr(message, "host dispatch on CPU");
}

/* The caller also checks that nothing was printed. */
static void manners(void) {
    struct sigaction before[NSIG], after;
    memset(before, 0, sizeof before);
    for (int number = 1; number < SIGRTMIN - 2; number++) sigaction(number, NULL, &before[number]);
    int logged = 0;
    edgerun_set_log_callback(count_choices, &logged);
    edgerun_close(open_bundle(0));
    edgerun_set_log_callback(NULL, NULL);
    edgerun_runtime *left_open = open_bundle(60000);
    good_frame(left_open, 1);
    EXPECT(logged == 1 && !strcmp(setlocale(LC_ALL, NULL), "C") && !getenv("LC_CTYPE"));
    EXPECT(!strcmp(edgerun_version(), other));
    for (int number = 1; number < SIGRTMIN - 2; number++)
        EXPECT(!sigaction(number, NULL, &after) && after.sa_handler == before[number].sa_handler);
}

static void *own_runtime(void *name) {
    edgerun_runtime *runtime = open_bundle(60000);
    EXPECT(!*edgerun_last_error());
    FAILS(edgerun_set_input(runtime, name, gain, 8), INPUT, name);
    for (int frame = 0; frame < 300; frame++) good_frame(runtime, (float)frame);
    EXPECT(strstr(edgerun_last_error(), name));
    return runtime;
}

static void *one_frame(void *runtime) {
    good_frame(runtime, 2);
    return NULL;
}

static void on_new_thread(void *(*work)(void *), void *argument) {
    pthread_t thread;
    EXPECT(!pthread_create(&thread, NULL, work, argument) && !pthread_join(thread, NULL));
}

/* They race to start the interpreter, and the one that did is gone before the runtimes are closed. */
static void threads(void) {
    char *names[] = {"first", "second", "third"};
    pthread_t started[3];
    void *runtime;
    for (int i = 0; i < 3; i++) EXPECT(!pthread_create(&started[i], NULL, own_runtime, names[i]));
    for (int i = 0; i < 3; i++) {
        EXPECT(!pthread_join(started[i], &runtime));
        for (int turn = 0; turn < 5; turn++) on_new_thread(one_frame, runtime);
        edgerun_close(runtime);
    }
}

static long resident_kib(void) {
    long pages;
    FILE *file = fopen("/proc/self/statm", "r");
    EXPECT(file && fscanf(file, "%*d %ld", &pages) == 1);
    fclose(file);
    return pages * sysconf(_SC_PAGESIZE) / 1024;
}

static void frame_with_route(edgerun_runtime *runtime) {
    const edgerun_decision *route;
    size_t count;
    good_frame(runtime, 1);
    OK(edgerun_get_route(runtime, &route, &count));
    FAILS(edgerun_run(runtime, NULL), INPUT, "is missing");
}

static void frame_on_new_thread(edgerun_runtime *runtime) { on_new_thread(one_frame, runtime); }

static void open_and_close(edgerun_runtime *beside) {
    edgerun_runtime *runtime = open_bundle(60000);
    good_frame(runtime, 1);
    edgerun_close(runtime);
    good_frame(beside, 1);
}

static long growth_kib(void (*step)(edgerun_runtime *), edgerun_runtime *runtime, int count) {
    for (int warming = 0; warming < count / 10; warming++) step(runtime);
    long before_kib = resident_kib();
    for (int i = 0; i < count; i++) step(runtime);
    return resident_kib() - before_kib;
}

static void soak(void) {
    edgerun_runtime *runtime = open_bundle(60000);
    printf("{\"100000 frames\": %ld, ", growth_kib(frame_with_route, runtime, 100000));
    printf("\"5000 threads\": %ld, ", growth_kib(frame_on_new_thread, runtime, 5000));
    printf("\"200 opens\": %ld}", growth_kib(open_and_close, runtime, 200));
    edgerun_close(runtime);
}

int main(int argc, char **argv) {
    bundle = argv[2];
    other = argv[argc - 1];
#define SCENARIO(name) \
    if (strstr(argv[1], #name)) name(), ran++
    int ran = 0;
    SCENARIO(threads);
    SCENARIO(frames);
    SCENARIO(bad_opening);
    SCENARIO(bad_calls);
    SCENARIO(manners);
    SCENARIO(soak);
    return !ran;
}
