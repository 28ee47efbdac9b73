// Set the conditional nodes of the frame graph, and record the route. One thread each.

typedef unsigned long long cudaGraphConditionalHandle;
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(cudaGraphConditionalHandle, unsigned int);

// `choice` is null unless this If is an arm of a switch.
KERNEL set_if(cudaGraphConditionalHandle condition, const unsigned char *predicate, int64 wanted, int32 *runs,
              int32 *choice, int64 label) {
    bool open = (*predicate != 0) == (wanted != 0);
    if (open) {
        *runs += 1;
        if (choice) *choice = (int32)label + 1;
    }
    cudaGraphSetConditional(condition, open);
}

#ifdef __CUDA_ARCH__
__device__ int64 clock_ns() {
    int64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}
#endif

KERNEL stamp_clock(int64 *stamp_ns) { *stamp_ns = clock_ns(); }

// The deadline guard. After `latest_ns`, this gate's body and the work that must follow it no longer fit.
KERNEL set_guarded_if(cudaGraphConditionalHandle condition, const unsigned char *predicate, int32 *runs, int32 *cut,
                      const int64 *latest_ns) {
    bool wanted = *predicate != 0, open = wanted && clock_ns() <= *latest_ns;
    *runs = open;
    *cut = wanted && !open;
    cudaGraphSetConditional(condition, open);
}

// Runs before a WHILE node with `entering` set, and again at the end of each trip.
KERNEL set_while(cudaGraphConditionalHandle condition, const unsigned char *predicate, int64 entering, int32 *runs,
                 int32 *trips, int64 max_trips) {
    int32 done = entering ? 0 : *trips;
    bool again = *predicate != 0 && done < max_trips;
    *trips = done + again;
    *runs += again;
    cudaGraphSetConditional(condition, again);
}
