// table[rows[i]] = reduce(table[rows[i]], updates[i]), for rows of `width` numbers. Export has clamped the rows.
// Float sums arrive in any order, so their last bits may differ from run to run.

#define SPAN_ROWS 16

template <typename T> struct Word { typedef unsigned int Bits; };
template <> struct Word<int64> { typedef unsigned long long Bits; };

struct Reduce_mul { template <typename T> __device__ static T of(T a, T b) { return a * b; } };
struct Reduce_max { template <typename T> __device__ static T of(T a, T b) { return b > a || b != b ? b : a; } };
struct Reduce_min { template <typename T> __device__ static T of(T a, T b) { return b < a || b != b ? b : a; } };
struct Reduce_add { template <typename T> __device__ static T of(T a, T b) { return a + b; } };

template <typename Reduce, typename T> __device__ void reduce_into(Reduce, T *target, T update) {
    typedef typename Word<T>::Bits Bits;
    union { T number; Bits bits; } seen, wanted;
    seen.bits = *(volatile Bits *)target;
    for (;;) {
        wanted.number = Reduce::of(seen.number, update);
        if (wanted.bits == seen.bits) return;
        Bits found = atomicCAS((Bits *)target, seen.bits, wanted.bits);
        if (found == seen.bits) return;
        seen.bits = found;
    }
}

// Zeros, as masked rows hold, need no atomic.
__device__ void reduce_into(Reduce_add, float32 *target, float32 update) { if (update != 0) atomicAdd(target, update); }
__device__ void reduce_into(Reduce_add, int32 *target, int32 update) { if (update != 0) atomicAdd(target, update); }
__device__ void reduce_into(Reduce_add, int64 *target, int64 update) {
    if (update != 0) atomicAdd((unsigned long long *)target, (unsigned long long)update);
}

template <typename T> __device__ T widened(T number) { return number; }

// FP16's bits stand in FP32's places, and the product moves the exponent's bias.
__device__ float32 widened(unsigned short half) {
    union { unsigned int bits; float32 number; } value;
    value.bits = (half & 0x7fffu) << 13;
    if ((half & 0x7c00u) == 0x7c00u) value.bits |= 0x7f800000u;
    else value.number *= 0x1p112f;
    value.bits |= (half & 0x8000u) << 16;
    return value.number;
}

// A thread takes one column of a span of updates, and joins neighbours that go to one row before it sends them.
// A cloud's padding all goes to one spare row, where an atomic for each point would queue.
template <typename Reduce, typename T, typename Update>
__device__ void scatter(T *table, const int64 *rows, const Update *updates, int64 width, int64 length, int64 count) {
    FOR_EACH(i, count) {
        int64 span = i / width, column = i - span * width, first = span * SPAN_ROWS, row = rows[first];
        T joined = widened(updates[first * width + column]);
        for (int64 next = first + 1; next < first + SPAN_ROWS && next < length; ++next) {
            int64 next_row = rows[next];
            T update = widened(updates[next * width + column]);
            if (next_row != row) reduce_into(Reduce(), table + row * width + column, joined);
            joined = next_row == row ? Reduce::of(joined, update) : update;
            row = next_row;
        }
        reduce_into(Reduce(), table + row * width + column, joined);
    }
}

#define SCATTER(reduction, name, T, Update)                                                              \
    KERNEL scatter_##reduction##_##name(                                                                 \
        T *table, const int64 *rows, const Update *updates, int64 width, int64 length, int64 count) {    \
        scatter<Reduce_##reduction>(table, rows, updates, width, length, count);                         \
    }
#define SCATTERS(T) SCATTER(add, T, T, T) SCATTER(mul, T, T, T) SCATTER(max, T, T, T) SCATTER(min, T, T, T)

SCATTERS(float32)
SCATTERS(int32)
SCATTERS(int64)
SCATTER(add, float16, float32, unsigned short)  // features come from FP16 layers, and are summed in FP32

// With no reduction only the size of a number matters.
#define OVERWRITE(bytes, T)                                                                                \
    KERNEL overwrite_##bytes##_bytes(T *table, const int64 *rows, const T *updates, int64 width, int64 count) { \
        FOR_EACH(i, count) table[rows[i / width] * width + i % width] = updates[i];                        \
    }

OVERWRITE(2, short)
OVERWRITE(4, int32)
OVERWRITE(8, int64)
