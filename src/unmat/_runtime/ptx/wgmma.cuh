// wgmma, Hopper's asynchronous matrix product.
// A warpgroup is four warps. It multiplies 64 x 16 numbers in its registers by 16 x 64 in shared memory.
// Lane l of warp w holds rows 16 w + l / 4 and that + 8, and of each 8 columns, 2 (l % 4) and the next.
#include "_runtime/ptx/mbarrier.cuh"

struct Fragment { u32 pairs[4]; };  // the first row, the second, and both again for columns 8 to 15
struct Accumulator { float at[32]; };  // for each 8 columns: two of the first row, then two of the second

// The right operand is made of cores: 8 of its columns, 16 bytes of each, in 128 bytes.
struct CoreMatrices {
  u32 first;  // from the start of shared memory, in units of 16 bytes
  u32 to_deeper, to_next;  // bytes to the core of the same columns' next 8 numbers, and of the next 8 columns
};

// Through a shuffle, the compiler knows that a branch keeps the warp together, and so uses its uniform registers.
DEVICE int uniform(int x) { return __shfl_sync(ALL_LANES, x, 0); }

#ifdef __CUDACC__

// Lets the products that follow a barrier see this thread's writes to shared memory.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A whole warpgroup gives up registers, or takes those that another gave up.
template <int COUNT> DEVICE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Those before the last commit, whose operands can then be used again.
DEVICE void wgmma_wait_previous() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }

DEVICE void wgmma_wait_all(Accumulator& product) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  for (float& entry : product.at) keep_in_register(entry);
}

#define FOUR(k) "+f"(product.at[k]), "+f"(product.at[k + 1]), "+f"(product.at[k + 2]), "+f"(product.at[k + 3])
#define WGMMA_64(type)                                                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {%0, %1, %2, %3, %4, %5, %6, "   \
               "%7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, " \
               "%26, %27, %28, %29, %30, %31}, {%32, %33, %34, %35}, %36, %37, 1, 1, 0;"                      \
               : FOUR(0), FOUR(4), FOUR(8), FOUR(12), FOUR(16), FOUR(20), FOUR(24), FOUR(28)                  \
               : "r"(x.pairs[0]), "r"(x.pairs[1]), "r"(x.pairs[2]), "r"(x.pairs[3]), "l"(right), "n"(int(ADD)))

DEVICE u64 descriptor(CoreMatrices y) {
  const u32 start = shared_address(shared_memory()) / 16 + y.first;
  return u64(y.to_next / 16) << 32 | ((y.to_deeper / 16 << 16) + start);
}

template <bool ADD, bool BFLOAT = false>
DEVICE void wgmma(Accumulator& product, const Fragment& x, CoreMatrices y) {
  const u64 right = descriptor(y);
  if (BFLOAT) WGMMA_64("bf16");
  else WGMMA_64("f16");
}

#else

DEVICE void fence_proxy_async() {}
template <int COUNT> DEVICE void lower_registers() {}
template <int COUNT> DEVICE void raise_registers() {}
DEVICE void wgmma_fence() {}
DEVICE void wgmma_commit() {}
DEVICE void wgmma_wait_previous() { __syncwarp(); }
DEVICE void wgmma_wait_all(Accumulator&) { __syncwarp(); }

template <bool ADD, bool BFLOAT = false>
DEVICE void wgmma(Accumulator& product, const Fragment& x, CoreMatrices y) {
  const auto number = [](unsigned short bits) { return BFLOAT ? widened(BFloat16{bits}) : widened(Half{bits}); };
  float rows[2][16];
  for (int row = 0; row < 2; ++row) {
    const uint64_t* of_lanes = host::exchange(u64(x.pairs[row + 2]) << 32 | x.pairs[row]) + threadIdx.x % 32 / 4 * 4;
    for (int k = 0; k < 16; ++k) rows[row][k] = number(of_lanes[k % 8 / 2] >> (k / 8 * 32 + k % 2 * 16));
  }
  for (int at = 0; at < 32; ++at) {
    const char* column = shared_memory() + at / 4 * y.to_next + (y.first + threadIdx.x % 4 * 2 + at % 2) * 16;
    double sum = ADD ? product.at[at] : 0;
    for (int k = 0; k < 16; ++k)
      sum += rows[at / 2 % 2][k] * number(reinterpret_cast<const unsigned short*>(column + k / 8 * y.to_deeper)[k % 8]);
    product.at[at] = sum;
  }
}

#endif
