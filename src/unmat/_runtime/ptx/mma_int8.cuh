// A warp's exact product of 16 x 32 unsigned bytes with 32 x 8 signed ones, on Tensor Cores.
// Lane l has 8 bytes of rows l / 4 and l / 4 + 8, and the 8 that meet them of column l / 4. It gets the sums of those
// rows with columns 2 (l % 4) and the next.
#include "_runtime/ptx/common.cuh"

struct alignas(8) Octet { u32 first, second; };

#if defined(__CUDACC__) && __CUDA_ARCH__ >= 800

DEVICE void mma_int8(int (&sums)[4], Octet upper, Octet lower, Octet column) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(upper.first), "r"(lower.first), "r"(upper.second), "r"(lower.second), "r"(column.first),
        "r"(column.second));
}

#elif defined(__CUDACC__)

// Turing takes a quarter at a time: 8 rows, 16 deep.
DEVICE void mma_int8(int (&sums)[4], Octet upper, Octet lower, Octet column) {
  const auto add = [](int* pair, u32 row, u32 column) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.u8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(pair[0]), "+r"(pair[1]) : "r"(row), "r"(column));
  };
  add(sums, upper.first, column.first), add(sums + 2, lower.first, column.first);
  add(sums, upper.second, column.second), add(sums + 2, lower.second, column.second);
}

#else

DEVICE void mma_int8(int (&sums)[4], Octet upper, Octet lower, Octet column) {
  const int own = threadIdx.x % 32;
  signed char columns[2][32];
  memcpy(columns, host::exchange(host::bit_cast<u64>(column)) + own % 4 * 8, sizeof columns);
  for (int half = 0; half < 2; ++half) {
    const uint64_t* of_lanes = host::exchange(host::bit_cast<u64>(half ? lower : upper));
    const u8* row = reinterpret_cast<const u8*>(of_lanes + own / 4 * 4);
    for (int k = 0; k < 64; ++k) sums[2 * half + k / 32] += row[k % 32] * columns[k / 32][k % 32];
  }
}

#endif
