// wgmma on the swizzled tiles of tma.cuh, with the left operand in shared memory (ss) or in registers (rs).
#include "_runtime/ptx/tma.cuh"
#include "_runtime/ptx/wgmma.cuh"

#ifdef __CUDACC__

// Permuted rows of 128 bytes, with 1,024 from one 8 to the next and 8,192 from one tile to the next.
// An address's high bits name the block.
DEVICE u64 descriptor(const char* start) {
  return 1ULL << 62 | 64ULL << 32 | (512 << 16) + shared_address(start) % (1 << 18) / 16;
}

template <bool BY_COLUMNS>
DEVICE u64 right_descriptor(const Tile* ys, int step) { return descriptor(ys->bytes) + (BY_COLUMNS ? 128 : 2) * step; }

#define BOTH(k) "+f"(products[(k) / 32].at[(k) % 32]), "+f"(products[(k) / 32].at[(k) % 32 + 1])
#define EIGHT(k) BOTH(k), BOTH(k + 2), BOTH(k + 4), BOTH(k + 6)
#define SUMS_OF(tile) EIGHT(32 * tile), EIGHT(32 * tile + 8), EIGHT(32 * tile + 16), EIGHT(32 * tile + 24)
#define SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SUMS_32 SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_64 SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_128 SUMS_64                                                                                              \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, "       \
  "%53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PRODUCT(columns, type)                                                                                        \
  "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" SUMS_##columns "}, "
#define PAIRS_OF(x) "r"(x.pairs[0]), "r"(x.pairs[1]), "r"(x.pairs[2]), "r"(x.pairs[3])
#define DEFINE_TILE_PRODUCTS(Type, type)                                                                              \
  template <bool BY_COLUMNS, int COUNT>                                                                               \
  DEVICE void wgmma_ss(Type, Accumulator (&products)[COUNT], const Tile& x, const Tile* ys, int step) {               \
    const u64 left = descriptor(x.bytes) + 2 * step, right = right_descriptor<BY_COLUMNS>(ys, step);                  \
    if constexpr (COUNT == 1)                                                                                         \
      asm volatile(PRODUCT(64, type) "%32, %33, 1, 1, 1, 0, %34;"                                                     \
                   : SUMS_OF(0) : "l"(left), "l"(right), "n"(int(BY_COLUMNS)));                                       \
    else                                                                                                              \
      asm volatile(PRODUCT(128, type) "%64, %65, 1, 1, 1, 0, %66;"                                                    \
                   : SUMS_OF(0), SUMS_OF(1) : "l"(left), "l"(right), "n"(int(BY_COLUMNS)));                           \
  }                                                                                                                   \
  template <bool BY_COLUMNS>                                                                                          \
  DEVICE void wgmma_rs(Type, Accumulator (&products)[1], const Fragment& x, const Tile* ys, int step) {               \
    const u64 right = right_descriptor<BY_COLUMNS>(ys, step);                                                         \
    asm volatile(PRODUCT(64, type) "{%32, %33, %34, %35}, %36, 1, 1, 1, %37;"                                         \
                 : SUMS_OF(0) : PAIRS_OF(x), "l"(right), "n"(int(BY_COLUMNS)));                                       \
  }

DEFINE_TILE_PRODUCTS(Half, "f16")
DEFINE_TILE_PRODUCTS(BFloat16, "bf16")

#else

template <class Type>
DEVICE float number_in(const Tile& tile, int row, int column) {
  return widened(reinterpret_cast<const Type*>(tile.bytes + Tile::place_of(row, column / 8))[column % 8]);
}

template <bool BY_COLUMNS, class Type>
DEVICE float right_number(const Tile& tile, int depth, int column) {
  return BY_COLUMNS ? number_in<Type>(tile, depth, column) : number_in<Type>(tile, column, depth);
}

// Adds the products of depths 16 step to 16 step + 15 of the rows of x with those of the rows, or the columns,
// of one or two tiles.
template <bool BY_COLUMNS, class Type, int COUNT>
DEVICE void wgmma_ss(Type, Accumulator (&products)[COUNT], const Tile& x, const Tile* ys, int step) {
  for (int at = 0; at < 32 * COUNT; ++at) {
    const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + at / 2 % 2 * 8;
    const int column = threadIdx.x % 4 * 2 + at % 32 / 4 * 8 + at % 2;
    for (int k = 16 * step; k < 16 * step + 16; ++k)
      products[at / 32].at[at % 32] +=
          number_in<Type>(x, row, k) * right_number<BY_COLUMNS, Type>(ys[at / 32], k, column);
  }
}

// The same for a fragment's rows, and one tile.
template <bool BY_COLUMNS, class Type>
DEVICE void wgmma_rs(Type, Accumulator (&products)[1], const Fragment& x, const Tile* ys, int step) {
  for (int row = 0; row < 2; ++row) {
    const uint64_t* of_lanes = host::exchange(u64(x.pairs[row + 2]) << 32 | x.pairs[row]) + threadIdx.x % 32 / 4 * 4;
    for (int k = 0; k < 16; ++k) {
      const float own = widened(Type{static_cast<unsigned short>(of_lanes[k % 8 / 2] >> (k / 8 * 32 + k % 2 * 16))});
      for (int at = 0; at < 16; ++at)
        products[0].at[at / 2 * 4 + 2 * row + at % 2] +=
            own * right_number<BY_COLUMNS, Type>(*ys, 16 * step + k, at / 2 * 8 + threadIdx.x % 4 * 2 + at % 2);
    }
  }
}

#endif
