// One vector times a LatticeMatrix by one-sided tables, with each step towards a quick kernel behind a switch.
// A thread block takes a band of rows by a strip of 32 code blocks, whose tables hold x's products with all codewords.
// lattice_tables.py lays the codes out as the switches ask: strip by strip, and in a strip row by row.
#include "_runtime/ptx/pdl.cuh"
#include "lattice/_cuda/rotation.cuh"

constexpr int STRIP = 32, TABLE = STRIP * 256;
constexpr int PIECE = 16 / BITS, PIECES = STRIP / PIECE;  // blocks in 16 bytes, and those in a row of a strip
constexpr int AHEAD = 4;  // reads in flight

struct TablesArgs {
  RotationArgs rotation;
  BFloat16* x;
  const float* rotated;  // unless FUSED
  const float* words;  // [256, 8], each with its share of the centre taken off
  float* tables;  // unless FUSED
  const u8* codes;
  const float* scales;
  float* partials;  // [strips, rows]
  u64* arrivals;  // for each band. They only grow.
  BFloat16* y;
  i64 rows;
  i64 strips;
  i64 band;
};

DEVICE int entry(int block, int code) { return CONFLICT_FREE ? code * STRIP + block : block * 256 + code; }
DEVICE float* shared_table() { return reinterpret_cast<float*>(shared_memory()); }
DEVICE float* scratch() { return shared_table() + TABLE; }

DEVICE void fill_table(const TablesArgs& args, const float* strip, float* table) {
  const Run<float, 8> x = reinterpret_cast<const Run<float, 8>*>(strip)[lane()];
#pragma unroll 8
  for (int code = threadIdx.x / 32; code < 256; code += THREADS / 32) {
    const Run<float, 8> word = reinterpret_cast<const Run<float, 8>*>(args.words)[code];
    float sum = 0;
#pragma unroll
    for (int k = 0; k < 8; ++k) sum += x.at[k] * word.at[k];
    table[entry(lane(), code)] = sum;
  }
}

// A strip is one of a segment's four runs.
DEVICE const float* rotated_strip(const TablesArgs& args, int strip) {
  float* runs = scratch();
  if (threadIdx.x < 128) {
    const int place = strip / 4 * SEGMENT + 8 * threadIdx.x;
    const Eight<BFloat16> stored = read_block(Row<BFloat16>{args.x, args.rotation.features}, place);
    float block[8];
    for (int k = 0; k < 8; ++k) block[k] = stored[k];
    flip_signs(block, args.rotation, place), mix_run(block, args.rotation, place);
    for (int k = 0; k < 8; ++k) runs[8 * threadIdx.x + k] = block[k];
  }
  __syncthreads();
  if (float* own = runs + threadIdx.x; threadIdx.x < RUN)
    mix_across_runs(own[0], own[RUN], own[2 * RUN], own[3 * RUN], SEGMENT);
  __syncthreads();
  return runs + strip % 4 * RUN;
}

DEVICE void row_to_a_thread(const TablesArgs& args, const float* table, i64 first, i64 end) {
  for (i64 row = first + threadIdx.x; row < end; row += THREADS) {
    float sum = 0;
    for (int at = 0; at < STRIP * BITS; ++at) {
      int code = 0;
      if (PACKED) code = args.codes[row * STRIP * BITS + at];
      for (int k = 7; k >= 0 && !PACKED; --k) code = 2 * code + args.codes[(row * STRIP * BITS + at) * 8 + k];
      sum += (1 << at % BITS) * table[entry(at / BITS, code)];
    }
    args.partials[row] = sum;
  }
}

// Without conflicts, a row's blocks are turned by its number when they are packed, so a warp reads 32 different ones.
DEVICE float sum_of_piece(const float* table, const u32 (&codes)[4]) {
  float sum = 0;
#pragma unroll
  for (int at = 0; at < 16; ++at) {
    const int block = lane() % PIECES * PIECE + (at / BITS + CONFLICT_FREE * (lane() / PIECES)) % PIECE;
    const u32 offset = __dp4a(codes[at / 4], u32(4 * entry(0, 1)) << at % 4 * 8, u32(4 * entry(block, 0)));
    sum += (1 << at % BITS) * *reinterpret_cast<const float*>(reinterpret_cast<const char*>(table) + offset);
  }
  return sum;
}

DEVICE float sum_of_row(float sum) {
  if (SHUFFLES) {
    for (int distance = PIECES / 2; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    return sum;
  }
  __syncthreads();
  scratch()[threadIdx.x] = sum;
  __syncthreads();
  for (int k = 1; k < PIECES && lane() % PIECES == 0; ++k) sum += scratch()[threadIdx.x + k];
  return sum;
}

DEVICE void piece_to_a_lane(const TablesArgs& args, const float* table, i64 first, i64 end) {
  constexpr int STEP = THREADS / PIECES;
  const u8* start = args.codes + first * STRIP * BITS + threadIdx.x % PIECES * 16;
  const int rows = end - first, own = threadIdx.x / PIECES;
  u32 ring[AHEAD][4];
  const auto read = [&](int k, int row) { read_ahead<4>(ring[k], start + min(row, rows - 1) * STRIP * BITS); };
#pragma unroll
  for (int k = 0; k < AHEAD; ++k) read(k, own + k * STEP);
  __syncthreads();  // for the table
  for (int top = 0; top < rows; top += AHEAD * STEP)
#pragma unroll
    for (int k = 0; k < AHEAD; ++k) {
      const int row = top + k * STEP + own;
      const float sum = sum_of_row(sum_of_piece(table, ring[k]));
      if (top + AHEAD * STEP < rows) read(k, row + AHEAD * STEP);
      if (row < rows && lane() % PIECES == 0) args.partials[first + row] = sum;
    }
}

// Eight lanes add up a row's strips. The rows come in whole warps.
DEVICE void add_strips(const TablesArgs& args, i64 first, i64 end) {
  for (i64 row = first + threadIdx.x / 8; row < end; row += THREADS / 8) {
    float sum = 0;
#pragma unroll 4
    for (int strip = lane() % 8; strip < args.strips; strip += 8) sum += args.partials[strip * args.rows + row];
    for (int distance = 4; distance; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    if (lane() % 8 == 0) round_to(args.y[row], sum * args.scales[row]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) build_tables(const __grid_constant__ TablesArgs args) {
  fill_table(args, args.rotated + blockIdx.x * RUN, args.tables + blockIdx.x * TABLE);
}

extern "C" __global__ void __launch_bounds__(THREADS) finish_rows(const __grid_constant__ TablesArgs args) {
  add_strips(args, blockIdx.x * (THREADS / 8), min(args.rows, (blockIdx.x + 1LL) * (THREADS / 8)));
}

// If it is FUSED, there are no more blocks than multiprocessors, so those of a band can wait for each other.
extern "C" __global__ void __launch_bounds__(THREADS) look_up_strips(const __grid_constant__ TablesArgs args) {
  const u32 strips = args.strips, strip = blockIdx.x % strips, band = blockIdx.x / strips;
  const i64 top = band * args.band, bottom = min(args.rows, top + args.band), offset = strip * args.rows;
  const float* table = SHARED ? shared_table() : args.tables + strip * TABLE;
  if (FUSED) {
    pdl_launch_dependents();
    const u32 lead = min(i64(32768), (bottom - top) * STRIP * BITS);
    if (threadIdx.x == 0) prefetch_l2(args.codes + (offset + top) * STRIP * BITS, lead);
    pdl_wait();
    fill_table(args, rotated_strip(args, strip), shared_table());
  } else if (SHARED) {
    const auto* source = reinterpret_cast<const Run<float, 4>*>(args.tables + strip * TABLE);
#pragma unroll
    for (int at = 0; at < TABLE / 4; at += THREADS)
      reinterpret_cast<Run<float, 4>*>(shared_table())[at + threadIdx.x] = source[at + threadIdx.x];
  }
  (COALESCED ? piece_to_a_lane : row_to_a_thread)(args, table, offset + top, offset + bottom);
  if (!FUSED) return;
  __syncthreads();
  if (threadIdx.x == 0) {
    __threadfence();
    const u64 goal = (atomicAdd(args.arrivals + band, 1ULL) / strips + 1) * strips;
    while (load_acquire(args.arrivals + band) < goal) {}
  }
  __syncthreads();
  const u32 share = (u32(args.band) + 4 * strips - 1) / (4 * strips) * 4;
  add_strips(args, top + strip * share, min(bottom, top + (strip + 1) * share));
}
