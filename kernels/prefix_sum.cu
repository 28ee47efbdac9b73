// Prefix sums and token compaction, in two passes: each tile's total, then each tile on top of those before it.
// The data is [lines / stride, length, stride], summed along the middle axis. A block takes one tile of one line.

#define THREAD_ITEMS 8
#define TILE_ITEMS (BLOCK_THREADS * THREAD_ITEMS)

// The sum of `mine` over the threads before this one; `total` is the sum over all.
template <typename T> __device__ T sum_before(T mine, T &total) {
    __shared__ T sums[BLOCK_THREADS];
    sums[threadIdx.x] = mine;
    __syncthreads();
    for (unsigned distance = 1; distance < BLOCK_THREADS; distance *= 2) {
        T other = threadIdx.x >= distance ? sums[threadIdx.x - distance] : T(0);
        __syncthreads();
        sums[threadIdx.x] += other;
        __syncthreads();
    }
    total = sums[BLOCK_THREADS - 1];
    T before = threadIdx.x ? sums[threadIdx.x - 1] : T(0);
    __syncthreads();
    return before;
}

// The part of a line that this thread handles.
struct Span {
    int64 length, stride, reverse, tile_count, line, tile, first, end;

    __device__ Span(int64 length, int64 stride, int64 reverse) : length(length), stride(stride), reverse(reverse) {
        tile_count = (length + TILE_ITEMS - 1) / TILE_ITEMS;
        line = blockIdx.x / tile_count;
        tile = blockIdx.x % tile_count;
        first = tile * TILE_ITEMS + threadIdx.x * THREAD_ITEMS;
        end = first + THREAD_ITEMS < length ? first + THREAD_ITEMS : length;
    }

    __device__ int64 at(int64 i) const {
        return (line / stride * length + (reverse ? length - 1 - i : i)) * stride + line % stride;
    }

    template <typename Sum, typename In> __device__ Sum own_sum(const In *data) const {
        Sum sum = 0;
        for (int64 i = first; i < end; ++i) sum += data[at(i)];
        return sum;
    }

    // The sum of this line's first `count` tiles.
    template <typename Sum> __device__ Sum tiles_sum(const Sum *tile_totals, int64 count) const {
        Sum mine = 0, total;
        for (int64 i = threadIdx.x; i < count; i += BLOCK_THREADS) mine += tile_totals[line * tile_count + i];
        sum_before(mine, total);
        return total;
    }

    // The sum of everything in this line before `first`.
    template <typename Sum, typename In> __device__ Sum start(const In *data, const Sum *tile_totals) const {
        Sum unused, earlier_tiles = tiles_sum(tile_totals, tile);
        return earlier_tiles + sum_before(own_sum<Sum>(data), unused);
    }
};

template <typename Sum, typename In> __device__ void total_tile(const In *data, Sum *tile_totals, Span span) {
    Sum total;
    sum_before(span.own_sum<Sum>(data), total);
    if (threadIdx.x == 0) tile_totals[blockIdx.x] = total;
}

template <typename T> __device__ void sum_tile(const T *data, const T *tile_totals, T *sums, Span span, bool exclusive) {
    T sum = span.start(data, tile_totals);
    for (int64 i = span.first; i < span.end; ++i) {
        T next = sum + data[span.at(i)];
        sums[span.at(i)] = exclusive ? sum : next;
        sum = next;
    }
}

#define PREFIX_SUM(T)                                                                                          \
    KERNEL tile_totals_##T(const T *data, T *tile_totals, int64 length, int64 stride, int64 reverse) {         \
        total_tile(data, tile_totals, Span(length, stride, reverse));                                          \
    }                                                                                                          \
    KERNEL prefix_sum_##T(const T *data, const T *tile_totals, T *sums, int64 length, int64 stride,            \
                          int64 reverse, int64 exclusive) {                                                    \
        sum_tile(data, tile_totals, sums, Span(length, stride, reverse), exclusive != 0);                      \
    }

PREFIX_SUM(float32)
PREFIX_SUM(int32)
PREFIX_SUM(int64)

KERNEL tile_totals_bool(const bool *keep, int64 *tile_totals, int64 length, int64 stride, int64 reverse) {
    total_tile(keep, tile_totals, Span(length, stride, reverse));
}

// `order` gets the kept rows' indices and then zeros, and `slots` the number of kept rows before each row.
KERNEL compact(const bool *keep, const int64 *tile_totals, int64 *order, int64 *slots, int64 *count, int64 length) {
    Span span(length, 1, 0);
    int64 kept = span.tiles_sum(tile_totals, span.tile_count);
    int64 slot = span.start(keep, tile_totals);
    for (int64 row = span.first; row < span.end; ++row) {
        slots[row] = slot;
        if (keep[row]) {
            order[slot++] = row;
        } else {
            order[kept + row - slot] = 0;
        }
    }
    if (blockIdx.x == 0 && threadIdx.x == 0) *count = kept;
}
