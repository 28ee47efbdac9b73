/* One frame of any bundle: raw inputs from files, and the raw outputs, one after another, on stdout.
 *
 *     cc minimal.c $(edgerun config --cflags --libs) -o minimal
 *     ./minimal model.edgerun image image.bin > outputs.bin
 */
#include <edgerun.h>
#include <stdio.h>
#include <stdlib.h>

static void check(edgerun_status status) {
    if (status == EDGERUN_OK) return;
    fprintf(stderr, "error: %s\n", edgerun_last_error());
    exit(2);
}

static void require(int ok, const char *what) {
    if (ok) return;
    perror(what);
    exit(2);
}

static void set_input_from_file(edgerun_runtime *runtime, const char *name, const char *path) {
    FILE *file = fopen(path, "rb");
    require(file && fseek(file, 0, SEEK_END) == 0, path);
    size_t bytes = (size_t)ftell(file);
    void *data = malloc(bytes);
    rewind(file);
    require(data && fread(data, 1, bytes, file) == bytes, path);
    check(edgerun_set_input(runtime, name, data, bytes));
    free(data);
    fclose(file);
}

int main(int argc, char **argv) {
    if (argc % 2) {
        fprintf(stderr, "usage: %s BUNDLE [INPUT_NAME FILE]... > OUTPUTS\n", argv[0]);
        return 2;
    }
    edgerun_runtime *runtime;
    check(edgerun_open(argv[1], NULL, &runtime));
    for (int i = 2; i < argc; i += 2) set_input_from_file(runtime, argv[i], argv[i + 1]);

    edgerun_frame frame;
    check(edgerun_run(runtime, &frame));

    const edgerun_info *info;
    check(edgerun_get_info(runtime, &info));
    fprintf(stderr, "%.2f ms on %s\n", frame.latency_ms, info->device);
    for (size_t i = 0; i < info->output_count; i++) {
        const edgerun_tensor *output = &info->outputs[i];
        void *data = malloc(output->bytes);
        check(edgerun_get_output(runtime, output->name, data, output->bytes));
        require(fwrite(data, 1, output->bytes, stdout) == output->bytes, "stdout");
        fprintf(stderr, "%s: %zu bytes of %s\n", output->name, output->bytes, output->dtype);
        free(data);
    }
    edgerun_close(runtime);
    return 0;
}
