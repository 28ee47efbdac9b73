// Runs edgerun's CUDA kernels on the CPU, with a fibre for each thread of a block, and stands in for libcuda's loader.

#include <ucontext.h>

#include <cstdint>
#include <vector>

#define __global__
#define __device__
#define __cudart_builtin__
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, *running;
static bool waited;
extern "C" { long long simulated_clock_ns, atomic_adds; }
static long long clock_ns() { return simulated_clock_ns; }

static void __syncthreads() {
    waited = true;
    swapcontext(running, &scheduler);
}
template <typename T> static T atomicAdd(T *target, T value) { return ++atomic_adds, (*target += value) - value; }
template <typename T> static T atomicCAS(T *target, T expected, T value) {
    T found = *target;
    if (found == expected) *target = value;
    return found;
}

#include "kernels.cu"

// A handle is the address of its value.
extern "C" void cudaGraphSetConditional(cudaGraphConditionalHandle handle, unsigned int value) { *(unsigned *)handle = value; }

typedef void (*Kernel)(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t);
static Kernel kernel;
static const uint64_t *a;
static void run_thread() { kernel(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]); }

extern "C" void emulate(Kernel function, unsigned blocks, unsigned threads, const uint64_t *arguments, int backwards) {
    const size_t stack_bytes = 32768;
    static std::vector<char> stacks(1024 * stack_bytes);
    static std::vector<ucontext_t> fibres(1024);
    kernel = function, a = arguments, gridDim.x = blocks;
    for (unsigned block = 0; block < blocks; ++block) {
        blockIdx.x = backwards ? blocks - 1 - block : block;
        bool first_round = true;
        do {
            waited = false;
            for (unsigned turn = 0; turn < threads; ++turn) {
                threadIdx.x = backwards ? threads - 1 - turn : turn;
                running = &fibres[turn];
                if (first_round && turn && !waited) {  // the first thread met no barrier, so none will
                    run_thread();
                    continue;
                }
                if (first_round) {
                    getcontext(running);
                    running->uc_stack = {&stacks[turn * stack_bytes], 0, stack_bytes};
                    running->uc_link = &scheduler;
                    makecontext(running, run_thread, 0);
                }
                swapcontext(&scheduler, running);
            }
            first_round = false;
        } while (waited);
    }
}

extern "C" { void *(*resolve)(const char *, int); }
extern "C" int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t, int *status) {
    *function = resolve(name, version);
    if (status) *status = *function ? 0 : 1;
    return 0;
}
