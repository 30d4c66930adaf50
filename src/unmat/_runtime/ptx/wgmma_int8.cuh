// A warpgroup's exact product of 64 x 32 unsigned bytes in registers with 32 x 16 to 256 signed ones in shared memory.
// Lane l has 8 bytes of each of its two rows (wgmma.cuh): the (l % 4)-th four of each half of the 32.
// A column is a row of the swizzled tiles of tma.cuh, of whose 128 bytes `step` picks 32.
#include "_runtime/ptx/mma_int8.cuh"
#include "_runtime/ptx/wgmma_tiles.cuh"

#ifdef __CUDACC__

#define INTS_4(k) "+r"(sums[k]), "+r"(sums[k + 1]), "+r"(sums[k + 2]), "+r"(sums[k + 3])
#define INTS_8(k) INTS_4(k), INTS_4(k + 4)
#define INTS_16(k) INTS_8(k), INTS_8(k + 8)
#define INTS_32(k) INTS_16(k), INTS_16(k + 16)
#define INTS_64(k) INTS_32(k), INTS_32(k + 32)
#define DEFINE_INT8_PRODUCT(columns, count, operands)                                                                 \
  DEVICE void wgmma_int8(int (&sums)[count], Octet upper, Octet lower, const char* tile, int step) {                  \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k32.s32.u8.s8 {" SUMS_##columns "}, " operands ", 1;"  \
                 : INTS_##count(0) : "r"(upper.first), "r"(lower.first), "r"(upper.second), "r"(lower.second),        \
                   "l"(descriptor(tile) + 2 * step));                                                                 \
  }

DEFINE_INT8_PRODUCT(16, 8, "{%8, %9, %10, %11}, %12")
DEFINE_INT8_PRODUCT(32, 16, "{%16, %17, %18, %19}, %20")
DEFINE_INT8_PRODUCT(64, 32, "{%32, %33, %34, %35}, %36")
DEFINE_INT8_PRODUCT(128, 64, "{%64, %65, %66, %67}, %68")

// As one instruction, it would need more registers than a thread has before it raises their number.
DEVICE void wgmma_int8(int (&sums)[128], Octet upper, Octet lower, const char* tile, int step) {
  wgmma_int8(reinterpret_cast<int(&)[64]>(sums[0]), upper, lower, tile, step);
  wgmma_int8(reinterpret_cast<int(&)[64]>(sums[64]), upper, lower, tile + 128 * 128, step);
}

template <int COUNT>
DEVICE void wgmma_wait_all(int (&sums)[COUNT]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
#pragma unroll
  for (int& sum : sums) keep_in_register(sum);
}

#else

template <int COUNT>
DEVICE void wgmma_int8(int (&sums)[COUNT], Octet upper, Octet lower, const char* tile, int step) {
  for (int row = 0; row < 2; ++row) {
    u8 quad[4][2][4];
    memcpy(quad, host::exchange(host::bit_cast<u64>(row ? lower : upper)) + threadIdx.x % 32 / 4 * 4, sizeof quad);
    for (int at = 0; at < COUNT / 2; ++at)
      for (int half = 0; half < 2; ++half) {
        const char* column = tile + Tile::place_of(at / 2 * 8 + threadIdx.x % 4 * 2 + at % 2, 2 * step + half);
        for (int k = 0; k < 16; ++k) sums[at / 2 * 4 + 2 * row + at % 2] += quad[k / 4][half][k % 4] * column[k];
      }
  }
}

template <int COUNT>
DEVICE void wgmma_wait_all(int (&)[COUNT]) { __syncwarp(); }

#endif
