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

// Runs before a WHILE node with `entering` set, and again at the end of each trip.
KERNEL set_while(cudaGraphConditionalHandle condition, const unsigned char *predicate, int64 entering, int32 *runs,
                 int32 *trips, int64 max_trips) {
    int32 done = entering ? 0 : *trips;
    bool again = *predicate != 0 && done < max_trips;
    *trips = done + again;
    *runs += again;
    cudaGraphSetConditional(condition, again);
}
