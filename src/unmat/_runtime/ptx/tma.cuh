// Copies by Hopper's Tensor Memory Accelerator: of plain bytes, and of swizzled tiles of 64 x 64 16-bit numbers.
#include "_runtime/ptx/mbarrier.cuh"

// A row is 128 bytes. Its 16-byte pieces are permuted by the row's number, so that a column of them spans the banks.
// A tile starts at a multiple of 1,024 bytes.
struct Tile {
  char bytes[64 * 128];
  static DEVICE int place_of(int row, int piece) { return 128 * row + 16 * (piece ^ row % 8); }
};

// A matrix as TMA sees it (tma.py). Past its edges it reads zeros and writes nothing.
struct alignas(64) TensorMap { i64 words[16]; };

#ifdef __CUDACC__

// True for one lane of a whole warp. Unlike a test of its number, it tells the compiler that only one starts a copy.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

// Counts as an arrival once the bytes are there.
DEVICE void tma_copy(char* shared, const void* global, u32 bytes, Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%3], %2;"
               "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(shared_address(&barrier)) : "memory");
}

template <class... Maps>
DEVICE void prefetch_tensor_maps(const TensorMap& map, const Maps&... others) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
  (prefetch_tensor_maps(others), ...);
}

// Asks L2 to drop a copy's lines first, for a matrix that is only passing through.
DEVICE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Counts as an arrival once the rows are there: `height` of them, which the map must have been made for.
// L2 merges blocks' requests for the same tile, but not those that name a policy, even the normal one.
DEVICE void tma_load(Tile& tile, const TensorMap& map, int row, int column, Mbarrier& barrier, int height = 64,
                          bool evict_first = false) {
  const u32 to = shared_address(&tile), counter = shared_address(&barrier);
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(counter), "r"(128 * height) : "memory");
  if (evict_first)
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                 "[%0], [%1, {%3, %2}], [%4], %5;"
                 ::"r"(to), "l"(&map), "r"(row), "r"(column), "r"(counter), "l"(evict_first_policy()) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %2}], [%4];" ::"r"(to), "l"(&map), "r"(row), "r"(column), "r"(counter) : "memory");
}

// Asks L2 for what tma_load would read.
DEVICE void tma_prefetch(const TensorMap& map, int row, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%2, %1}];" ::"l"(&map), "r"(row), "r"(column));
}

// Writes as many rows of a tile as the map was made for.
DEVICE void tma_store(const char* rows, const TensorMap& map, int row, int column, bool evict_first) {
  if (evict_first)
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%1, {%3, %2}], [%0], %4;"
                 ::"r"(shared_address(rows)), "l"(&map), "r"(row), "r"(column), "l"(evict_first_policy()) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%3, %2}], [%0];"
                 ::"r"(shared_address(rows)), "l"(&map), "r"(row), "r"(column) : "memory");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until this thread's writes, but for the latest few, have left shared memory.
template <int LATEST>
DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(LATEST) : "memory"); }

#else

DEVICE bool is_elected() { return __syncwarp(), threadIdx.x % 32 == 0; }  // elect.sync also waits for the warp.

DEVICE void tma_copy(char* shared, const void* global, u32 bytes, Mbarrier& barrier) {
  memcpy(shared, global, bytes);
  mbarrier_arrive(barrier);
}

// Calls `move` for each piece, with its place in the tile and its address, which is null outside the matrix.
template <class Move>
DEVICE void for_each_piece(const TensorMap& map, int top, int left, Move move) {
  const i64 address = map.words[0], rows = map.words[1], columns = map.words[2];
  for (int k = 0; k < 8 * map.words[3]; ++k) {
    const i64 row = top + k / 8, column = left + k % 8 * 8;
    const i64 piece = row < rows && column < columns ? address + 2 * (row * columns + column) : 0;
    move(Tile::place_of(k / 8, k % 8), reinterpret_cast<char*>(piece));
  }
}

template <class... Maps> DEVICE void prefetch_tensor_maps(const Maps&...) {}
DEVICE void tma_prefetch(const TensorMap&, int, int) {}

DEVICE void tma_load(Tile& tile, const TensorMap& map, int row, int column, Mbarrier& barrier, int height = 64,
                          bool = false) {
  memset(tile.bytes, 0, 128 * map.words[3]);
  for_each_piece(map, row, column, [&](int place, char* piece) { piece && memcpy(tile.bytes + place, piece, 16); });
  if (height == map.words[3]) mbarrier_arrive(barrier);  // Or the bytes would never add up.
}

DEVICE void tma_store(const char* rows, const TensorMap& map, int row, int column, bool) {
  for_each_piece(map, row, column, [&](int place, char* piece) { piece && memcpy(piece, rows + place, 16); });
}

template <int LATEST> DEVICE void tma_store_wait() {}

#endif
