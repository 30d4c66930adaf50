// A warp's 16 rows, in registers, times 8 x OCTETS columns in shared memory, on the Tensor Cores of sm_80 and up.
// On Hopper four warps start a product together, and it runs while they make the next rows.
// The layouts are those of wgmma.cuh, except that a register may also hold one TF32 number.
// Tensor Cores round their sums towards zero, so a long sum has to be moved to ordinary additions now and then.
#include "_runtime/ptx/wgmma.cuh"

struct TensorFloat { u32 bits; };  // a float whose lowest 13 bits are ignored

#ifdef __CUDACC__

#define SUMS_FROM(k) "+f"(sums[k]), "+f"(sums[k + 1]), "+f"(sums[k + 2]), "+f"(sums[k + 3])
#define ROWS_OF(x) "r"(x.pairs[0]), "r"(x.pairs[1]), "r"(x.pairs[2]), "r"(x.pairs[3])
#define DEFINE_PRODUCTS(Type, depth, types, layouts)                                                             \
  DEVICE void mma(Type, float* sums, const Fragment& x, u32 y, u32 deeper_y) {                                   \
    asm("mma.sync.aligned.m16n8" depth ".row.col.f32." types ".f32 "                                             \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                        \
        : SUMS_FROM(0) : ROWS_OF(x), "r"(y), "r"(deeper_y));                                                     \
  }                                                                                                              \
  DEVICE void wgmma_narrow(Type, float (&sums)[4], const Fragment& x, u64 y, int add) {                          \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %9, 0; wgmma.mma_async.sync.aligned.m64n8" depth ".f32."    \
                 types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, %8, add, 1, 1" layouts "; }"                        \
                 : SUMS_FROM(0) : ROWS_OF(x), "l"(y), "r"(add));                                                 \
  }                                                                                                              \
  DEVICE void wgmma_narrow(Type, float (&sums)[16], const Fragment& x, u64 y, int add) {                         \
    asm volatile("{ .reg .pred add; setp.ne.b32 add, %21, 0; wgmma.mma_async.sync.aligned.m64n32" depth ".f32."  \
                 types " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "               \
                 "{%16, %17, %18, %19}, %20, add, 1, 1" layouts "; }"                                            \
                 : SUMS_FROM(0), SUMS_FROM(4), SUMS_FROM(8), SUMS_FROM(12) : ROWS_OF(x), "l"(y), "r"(add));      \
  }

DEFINE_PRODUCTS(Half, "k16", "f16.f16", ", 0")
DEFINE_PRODUCTS(BFloat16, "k16", "bf16.bf16", ", 0")
DEFINE_PRODUCTS(TensorFloat, "k8", "tf32.tf32", "")

#else

template <class Type>
DEVICE double dot_of_registers(Type, u32 a, u32 b) {
  const auto at = [](u32 bits) { return double(widened(Type{static_cast<unsigned short>(bits)})); };
  return at(a) * at(b) + at(a >> 16) * at(b >> 16);
}

DEVICE double dot_of_registers(TensorFloat, u32 a, u32 b) {
  return double(__uint_as_float(a & ~0x1fffu)) * __uint_as_float(b & ~0x1fffu);
}

template <class Type>
DEVICE void mma(Type type, float* sums, const Fragment& x, u32 y, u32 deeper_y) {
  const int own = threadIdx.x % 32;
  u64 of_columns[8];
  memcpy(of_columns, host::exchange(u64(deeper_y) << 32 | y) + own % 4 * 8, sizeof of_columns);
  for (int row = 0; row < 2; ++row) {
    const uint64_t* of_row = host::exchange(u64(x.pairs[row + 2]) << 32 | x.pairs[row]) + own / 4 * 4;
    for (int column = 0; column < 2; ++column) {
      double sum = sums[2 * row + column];
      for (int k = 0; k < 8; ++k)
        sum += dot_of_registers(type, of_row[k / 2] >> k % 2 * 32, of_columns[4 * column + k / 2] >> k % 2 * 32);
      sums[2 * row + column] = fabs(float(sum)) > fabs(sum) ? nextafterf(sum, 0) : sum;
    }
  }
}

#endif

// The use is begin, start for each, and commit, any number of times, and then finish.
template <class Type, int COLUMN_OCTETS, bool ASYNCHRONOUS>
struct NarrowMma {
  float sums[4 * COLUMN_OCTETS] = {};

  static DEVICE void publish_writes() {}
  template <int COUNT> static DEVICE void begin(Fragment (&)[COUNT]) {}
  static DEVICE void commit() {}
  template <int COUNT> static DEVICE void finish(NarrowMma (&)[COUNT]) {}

  // Only the first does not `add`.
  DEVICE void start(const Fragment& x, CoreMatrices y, bool add) {
#pragma unroll
    for (int octet = 0; octet < COLUMN_OCTETS; ++octet) {
      const u32* core = reinterpret_cast<const u32*>(shared_memory() + 16 * y.first + y.to_next * octet);
      mma(Type{}, sums + 4 * octet, x, core[threadIdx.x % 32], core[y.to_deeper / 4 + threadIdx.x % 32]);
    }
  }
};

#ifdef __CUDACC__

template <class Type, int COLUMN_OCTETS>
struct NarrowMma<Type, COLUMN_OCTETS, true> {
  float sums[4 * COLUMN_OCTETS];

  static DEVICE void publish_writes() { fence_proxy_async(); }

  template <int COUNT>
  static DEVICE void begin(Fragment (&all)[COUNT]) {
    for (Fragment& x : all)
      for (u32& pair : x.pairs) keep_in_register(reinterpret_cast<int&>(pair));
    wgmma_fence();
  }

  static DEVICE void commit() { wgmma_commit(), wgmma_wait_previous(); }

  template <int COUNT>
  static DEVICE void finish(NarrowMma (&all)[COUNT]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    for (NarrowMma& products : all)
      for (float& sum : products.sums) keep_in_register(sum);
  }

  DEVICE void start(const Fragment& x, CoreMatrices y, bool add) { wgmma_narrow(Type{}, sums, x, descriptor(y), add); }
};

#endif
