// Set the conditional nodes of the frame graph, and record the route.

typedef unsigned long long cudaGraphConditionalHandle;
extern "C" __device__ __cudart_builtin__ void cudaGraphSetConditional(cudaGraphConditionalHandle, unsigned int);

#define WARP_THREADS 32

struct SmallCopy {
    Chunk *target;
    const Chunk *source;
    int64 count;
};

struct IfSetting {
    cudaGraphConditionalHandle condition;
    const unsigned char *predicate;
    int64 wanted;
    int32 *runs;
    int32 *choice;  // null unless this If is an arm of a switch
    int64 label;
};

// One block makes copies that do not overlap, a warp each, and then sets up to BLOCK_THREADS Ifs.
KERNEL copy_and_set_ifs(const SmallCopy *copies, int64 copy_count, const IfSetting *settings, int64 setting_count) {
    __shared__ bool open[BLOCK_THREADS];
    for (int64 i = threadIdx.x / WARP_THREADS; i < copy_count; i += BLOCK_THREADS / WARP_THREADS) {
        SmallCopy copy = copies[i];
        for (int64 at = threadIdx.x % WARP_THREADS; at < copy.count; at += WARP_THREADS) copy.target[at] = copy.source[at];
    }
    __syncthreads();
    if (threadIdx.x < setting_count) {
        IfSetting setting = settings[threadIdx.x];
        open[threadIdx.x] = (*setting.predicate != 0) == (setting.wanted != 0);
        *setting.runs += open[threadIdx.x];
    }
    __syncthreads();
    // From one thread, so that no calls race and the last arm that opens is the one recorded.
    for (int64 i = 0; threadIdx.x == 0 && i < setting_count; ++i) {
        if (open[i] && settings[i].choice) *settings[i].choice = (int32)settings[i].label + 1;
        cudaGraphSetConditional(settings[i].condition, open[i]);
    }
}

// The rest run as one thread.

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
