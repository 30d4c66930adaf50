// y = x Wᵀ for many vectors on Hopper, straight from the codes. The Tensor Cores are the ceiling.
// A warpgroup takes 64 rows and COLUMN_TILES x 64 vectors. It decodes 64 coordinates of its rows into registers, as
// float16, while the products of the 64 before are running. The vectors come from arrange_sm90.cu, in stages.
// A warp alone is too slow at decoding, so with few rows the block is SPLITS teams, each with its share of a row.
// A team's first thread refills its ring: a warp of its own would leave the others too few registers.
#include "_runtime/ptx/wgmma_tiles.cuh"
#include "lattice/_cuda/banked_codebook.cuh"

using Element = ELEMENT;

constexpr int TEAM = THREADS / SPLITS;
constexpr int LAG = 2;  // A stage is refilled so many tiles after its use, when no warp is likely to be still at it.

struct GemmArgs {
  const Tile* tiles;
  const float* units;
  const u8* codes;
  const float* scales;
  const Element* bias;  // or null
  Element* y;
  i64 vectors;
  i64 rows;
  i64 pieces;  // of a row
  i64 row_blocks;
};

struct Shared {
  BankedCodebook codebook;
  union {
    Tile stages[SPLITS * STAGES][COLUMN_TILES];
    float sums[32 * COLUMN_TILES][THREADS - TEAM + 32];  // of all teams but the first
  };
  Mbarrier full[SPLITS * STAGES], empty[SPLITS * STAGES];
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

struct Pipeline {
  const Tile* source;
  int k_tiles, first, k_tile = 0, stage = 0, phase = 0;

  DEVICE void fill(int place, int with) const {
    tma_copy(shared().stages[first + place][0].bytes, source + i64(with) * COLUMN_TILES, sizeof shared().stages[0],
               shared().full[first + place]);
  }

  DEVICE const Tile* full() const {
    mbarrier_wait(phase, shared().full[first + stage]);
    return shared().stages[first + stage];
  }

  // The warp is done with the tile before this one.
  DEVICE void advance() {
    if (lane() == 0 && k_tile) mbarrier_arrive(shared().empty[first + (stage ? stage : STAGES) - 1]);
    if (threadIdx.x % TEAM == 0 && k_tile >= LAG && k_tile - LAG + STAGES < k_tiles) {
      const int old = stage - LAG + (stage < LAG ? STAGES : 0);
      mbarrier_wait(phase - (stage < LAG), shared().empty[first + old]);
      fill(old, k_tile - LAG + STAGES);
    }
    __syncwarp();
    if (++k_tile, ++stage == STAGES) stage = 0, ++phase;
  }
};

// Two of a block's integers over 2,048. A byte is the bits of a subnormal float16, so no conversion is needed.
DEVICE u32 weight_pair(Octet bytes, int pair) {
  const u32 spread = __byte_perm(pair < 2 ? bytes.first : bytes.second, 0, pair % 2 ? 0x4342 : 0x4140);
  const u32 offsets = rounded_pair(Half{}, offset_of(2 * pair) / -2048.f, offset_of(2 * pair + 1) / -2048.f);
  return fused_pairs(spread, 0x78007800, offsets);  // times 2^15
}

DEVICE void add_k_tile(Accumulator (&sums)[COLUMN_TILES], const Piece (&pieces)[2], int half, Pipeline& pipeline) {
  Fragment weights[4];
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const int row = k % 2, block = k / 2;
    const Octet bytes = pieces[row].weights(2 * half + block);
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      u32& bits = weights[2 * block + pair / 2].pairs[pair % 2 * 2 + row];
      keep_in_register(reinterpret_cast<int&>(bits = weight_pair(bytes, pair)));
    }
  }
  const Tile* tiles = pipeline.full();
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4; ++step) wgmma_rs<false>(Half{}, sums, weights[step], tiles, step);
  wgmma_commit();
  wgmma_wait_previous();
  pipeline.advance();
}

// Leaves the totals with the first team.
DEVICE void add_teams(Accumulator (&sums)[COLUMN_TILES]) {
  __syncthreads();
  if (threadIdx.x >= TEAM)
#pragma unroll
    for (int k = 0; k < 32 * COLUMN_TILES; ++k) shared().sums[k][threadIdx.x - TEAM] = sums[k / 32].at[k % 32];
  __syncthreads();
  if (threadIdx.x < TEAM)
#pragma unroll
    for (int team = 0; team < SPLITS - 1; ++team)
#pragma unroll
      for (int k = 0; k < 32 * COLUMN_TILES; ++k)
        sums[k / 32].at[k % 32] += shared().sums[k][team * TEAM + threadIdx.x];
}

// A lane's two rows are neighbours, so that a warp writes whole sectors of y.
template <bool EVEN_ROWS>
DEVICE void write_products(const GemmArgs& args, const Accumulator (&sums)[COLUMN_TILES], i64 row, i64 first_vector) {
  const i64 next = min(row + 1, args.rows - 1);
  const float scales[2] = {4 * args.scales[row], 4 * args.scales[next]};  // x was taken times 512, and W over 2,048.
  const float bias[2] = {args.bias ? widened(args.bias[row]) : 0, args.bias ? widened(args.bias[next]) : 0};
  const int count = min(args.vectors - first_vector, i64(64 * COLUMN_TILES));
  Element* y = args.y + first_vector * args.rows + row;
#pragma unroll
  for (int tile = 0; tile < COLUMN_TILES; ++tile) {
    float units[16];
#pragma unroll
    for (int k = 0; k < 16; ++k) units[k] = args.units[first_vector + min(64 * tile + k / 2 * 8 + k % 2, count - 1)];
#pragma unroll
    for (int k = 0; k < 16; ++k) {
      const int vector = 64 * tile + k / 2 * 8 + k % 2;
      const float* own = sums[tile].at + k / 2 * 4 + k % 2;
      const float upper = own[0] * (units[k] * scales[0]) + bias[0], lower = own[2] * (units[k] * scales[1]) + bias[1];
      const u32 pair = rounded_pair(Element{}, upper, lower);
      Element* to = y + vector * args.rows;
      if (EVEN_ROWS && vector < count) *reinterpret_cast<u32*>(to) = pair;
      if (!EVEN_ROWS && vector < count) to[next - row].bits = pair >> 16, to[0].bits = pair;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) lattice_gemm_sm90(const __grid_constant__ GemmArgs args) {
  const u32 batch = blockIdx.x / u32(args.row_blocks), pieces = args.pieces, all_steps = (pieces + 3) / 4;
  const u32 team = SPLITS > 1 ? uniform(threadIdx.x / TEAM) : 0;
  const u32 first_step = all_steps * team / SPLITS, steps = all_steps * (team + 1) / SPLITS - first_step;
  const i64 row = (blockIdx.x - batch * args.row_blocks) * (TEAM / 2) + threadIdx.x % TEAM / 4 * 2;
  // Past the end a lane repeats the last row, whose sums are dropped, or the last piece, which meets zeros.
  const u8* codes[2] = {args.codes + min(row, args.rows - 1) * pieces * sizeof(Piece),
                        args.codes + min(row + 1, args.rows - 1) * pieces * sizeof(Piece)};
  const auto read = [&](Piece (&into)[2], u32 step) {
    const u32 offset = min(4 * (first_step + step) + lane() % 4, pieces - 1) * u32(sizeof(Piece));
    into[0].read(codes[0] + offset), into[1].read(codes[1] + offset);
  };
  pdl_launch_dependents();
  Codewords().share();
  if (threadIdx.x < SPLITS * STAGES)
    mbarrier_init(shared().full[threadIdx.x], 1), mbarrier_init(shared().empty[threadIdx.x], TEAM / 32);
  __syncthreads();
  pdl_wait();

  const Tile* tiles = args.tiles + (i64(batch) * all_steps + first_step) * 2 * COLUMN_TILES;
  Pipeline pipeline = {tiles, int(2 * steps), STAGES * int(team)};
  if (threadIdx.x % TEAM == 0)
    for (int k_tile = 0; k_tile < min(STAGES, pipeline.k_tiles); ++k_tile) pipeline.fill(k_tile, k_tile);
  __syncwarp();
  Piece ahead[DEPTH][2];
#pragma unroll
  for (int k = 0; k < DEPTH; ++k) read(ahead[k], k);
  Accumulator sums[COLUMN_TILES] = {};
#pragma unroll 1
  for (u32 step = 0; step < steps; step += DEPTH)
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      if (step + k >= steps) break;
      add_k_tile(sums, ahead[k], 0, pipeline), add_k_tile(sums, ahead[k], 1, pipeline);
      read(ahead[k], step + k + DEPTH);
    }
  for (Accumulator& product : sums) wgmma_wait_all(product);
  if constexpr (SPLITS > 1) add_teams(sums);
  const i64 first_vector = i64(batch) * 64 * COLUMN_TILES + lane() % 4 * 2;
  if (team || first_vector >= args.vectors || row >= args.rows) return;
  if (args.rows % 2) write_products<false>(args, sums, row, first_vector);
  else write_products<true>(args, sums, row, first_vector);
}
