// Every kernel runs in blocks of BLOCK_THREADS and takes only 64-bit arguments, so one launcher serves them all.
// NVRTC compiles these with no headers.

#define BLOCK_THREADS 256
#define KERNEL extern "C" __global__ void
#define FOR_EACH(i, count) \
    for (int64 i = blockIdx.x * (int64)BLOCK_THREADS + threadIdx.x; i < (count); i += gridDim.x * (int64)BLOCK_THREADS)

typedef int int32;
typedef long long int64;
typedef float float32;

// Tensors are padded to 256 bytes, so whole chunks are safe to move.
struct alignas(16) Chunk {
    int64 low, high;
};
