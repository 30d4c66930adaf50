// Tiles of 64 x 64 16-bit numbers in shared memory, a warpgroup's products of them on Hopper, and the blocks of a
// cluster. Each use of PTX has a host twin, as in portable.cuh.
#include "_runtime/warpgroup.cuh"

// A row is 128 bytes. Its 16-byte pieces are permuted by the row's number, so that a column of them spans the banks.
// A tile starts at a multiple of 1,024 bytes.
struct Tile {
  char bytes[64 * 128];
  static DEVICE int place_of(int row, int piece) { return 128 * row + 16 * (piece ^ row % 8); }
};

#ifdef __CUDACC__

// Copies 16 bytes, or writes zeros. A thread's copies finish in the batches that it commits.
DEVICE void start_piece_copy(void* shared, const void* global, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(shared_address(shared)), "l"(global), "r"(present ? 16 : 0) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int BATCHES>
DEVICE void finish_copies_except() { asm volatile("cp.async.wait_group %0;" ::"n"(BATCHES) : "memory"); }

DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }

// The same place in the shared memory of another block of the cluster.
template <class T>
DEVICE T* in_block(T* own, int rank, int own_rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(rank));
  return own;
}

DEVICE u64 describe(const char* start) { return 1ULL << 62 | 64ULL << 32 | (64 << 16) + shared_address(start) % (1 << 18) / 16; }

#define PRODUCT_SUMS FOUR(0), FOUR(4), FOUR(8), FOUR(12), FOUR(16), FOUR(20), FOUR(24), FOUR(28)
#define TILE_PRODUCT(type)                                                                                       \
  "wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, "  \
  "%11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
#define DEFINE_TILE_PRODUCTS(Type, type)                                                                         \
  DEVICE void start_rows_by_rows(Type, Product& product, const Tile& x, const Tile& y, int step) {               \
    asm volatile(TILE_PRODUCT(type) "%32, %33, 1, 1, 1, 0, 0;"                                                   \
                 : PRODUCT_SUMS : "l"(describe(x.bytes) + 2 * step), "l"(describe(y.bytes) + 2 * step));         \
  }                                                                                                              \
  DEVICE void start_fragment_by_columns(Type, Product& product, const Fragment& x, const Tile& y, int step) {    \
    asm volatile(TILE_PRODUCT(type) "{%32, %33, %34, %35}, %36, 1, 1, 1, 1;"                                     \
                 : PRODUCT_SUMS : "r"(x.pairs[0]), "r"(x.pairs[1]), "r"(x.pairs[2]), "r"(x.pairs[3]),            \
                                  "l"(describe(y.bytes) + 128 * step));                                          \
  }

DEFINE_TILE_PRODUCTS(Half, "f16")
DEFINE_TILE_PRODUCTS(BFloat16, "bf16")

#else

DEVICE void start_piece_copy(void* shared, const void* global, bool present) {
  struct alignas(16) Piece { u64 words[2]; };
  *static_cast<Piece*>(shared) = present ? *static_cast<const Piece*>(global) : Piece{};
}

DEVICE void commit_copies() {}
template <int BATCHES> DEVICE void finish_copies_except() {}
DEVICE void sync_cluster() { host::wait(host::cluster_barrier); }

template <class T>
DEVICE T* in_block(T* own, int rank, int own_rank) {
  char* start = host::current->block[rank - own_rank].shared.data();
  return reinterpret_cast<T*>(start + (reinterpret_cast<const char*>(own) - shared_memory()));
}

template <class Type>
DEVICE float number_in(const Tile& tile, int row, int column) {
  return widened(reinterpret_cast<const Type*>(tile.bytes + Tile::place_of(row, column / 8))[column % 8]);
}

// Adds the products of depths 16 step to 16 step + 15 of the rows of x with those of the rows of y.
template <class Type>
DEVICE void start_rows_by_rows(Type, Product& product, const Tile& x, const Tile& y, int step) {
  const int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  for (int at = 0; at < 32; ++at)
    for (int k = 16 * step; k < 16 * step + 16; ++k)
      product.at[at] += number_in<Type>(x, row + at / 2 % 2 * 8, k) * number_in<Type>(y, column + at / 4 * 8 + at % 2, k);
}

// The same for a fragment's rows and the columns of y.
template <class Type>
DEVICE void start_fragment_by_columns(Type, Product& product, const Fragment& x, const Tile& y, int step) {
  for (int row = 0; row < 2; ++row) {
    const uint64_t* of_lanes = host::exchange(u64(x.pairs[row + 2]) << 32 | x.pairs[row]) + threadIdx.x % 32 / 4 * 4;
    for (int k = 0; k < 16; ++k) {
      const float own = widened(Type{static_cast<unsigned short>(of_lanes[k % 8 / 2] >> (k / 8 * 32 + k % 2 * 16))});
      for (int at = 0; at < 16; ++at)
        product.at[at / 2 * 4 + 2 * row + at % 2] +=
            own * number_in<Type>(y, 16 * step + k, at / 2 * 8 + threadIdx.x % 4 * 2 + at % 2);
    }
  }
}

#endif
