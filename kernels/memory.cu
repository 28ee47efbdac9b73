// Copies and fills as kernels: a conditional body needs a kernel, and some drivers mishandle memset nodes in one.

KERNEL copy_chunks(Chunk *target, const Chunk *source, int64 count) { FOR_EACH(i, count) target[i] = source[i]; }

KERNEL fill_chunks(Chunk *target, int64 pattern, int64 count) { FOR_EACH(i, count) target[i] = Chunk{pattern, pattern}; }
