// y = x Wᵀ for half-precision vectors on Hopper. The sums are gemm_int8.cu's, so the result has the same bits.
// Shared memory's bandwidth is the ceiling, which the codebook's lookups share with wgmma's reads of the digits.
// A tile is some rows by a batch of vectors, whose digits are its COLUMNS. Two warpgroups each decode 64 rows into
// registers, 128 coordinates at a time, while their products with the last 128 are running. A third only starts copies:
// that takes so long that the others could not do it in passing.
#include "_runtime/ptx/barrier.cuh"
#include "lattice/_cuda/banked_codebook.cuh"
#include "lattice/_cuda/tile_sums_sm90.cuh"

constexpr int HALF_BYTES = 128 * COLUMNS, DIGIT_BYTES = STAGE_HALVES * HALF_BYTES;  // of half a step, and of a stage
// Unless the sums need them all, registers are left for a block of prepare_tiles_sm90.cu. A block that had to wait
// for that one's place would end microseconds after the others.
constexpr int REGISTERS = COLUMNS < 128 ? 96 : COLUMNS < 256 ? 104 : 168, PRODUCER_REGISTERS = 32;

struct Shared {
  BankedCodebook codebook;
  Mbarrier barriers[2][2][2 * MAX_STAGES];  // by team; for codes and digits; full and empty
  Mbarrier has_sums[8];
  u32 scales_sinks[THREADS / 4], terms_sinks[THREADS];
};
static_assert(sizeof(Shared) <= CODES_AT);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_memory()); }

// Where it lies comes through a shuffle, or the compiler would work that out again at every step.
struct Ring {
  u32 stages, stage_bytes, first_byte, first_barrier, stage = 0, phase = 0;

  DEVICE Ring(const GemmArgs& args, u32 team, bool of_digits) {
    stages = of_digits ? args.digit_stages : CODE_STAGES;
    stage_bytes = of_digits ? DIGIT_BYTES : 16 * 128 * args.team_warps;
    first_byte = uniform((of_digits ? DIGITS_AT : CODES_AT) + team * stages * stage_bytes);
    first_barrier = uniform(reinterpret_cast<char*>(shared().barriers[team][of_digits]) - shared_memory());
  }

  DEVICE char* bytes() const { return shared_memory() + (first_byte + stage * stage_bytes); }
  DEVICE Mbarrier& full(u32 of) const { return reinterpret_cast<Mbarrier*>(shared_memory() + first_barrier)[of]; }
  DEVICE Mbarrier& empty(u32 of) const { return full(MAX_STAGES + of); }
  DEVICE void wait() const { mbarrier_wait(phase, full(stage)); }

  DEVICE void release_previous() const {
    if (lane() == 0) mbarrier_arrive(empty((stage ? stage : stages) - 1));
  }

  DEVICE void turn() {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
};

// Those of experts are counted by an earlier kernel.
DEVICE u32 count_batches(const GemmArgs& args) {
  if (!args.source.places) return args.batches;
  pdl_wait();
  return uniform(*args.source.used_batches);
}

// A stage of codes is 128 bytes of each row, which start with a step's.
DEVICE void produce(const GemmArgs& args, u32 team, bool of_digits) {
  if (is_elected()) mbarrier_init_ring<MAX_STAGES>(shared().barriers[team][of_digits], args.team_warps);
  __syncwarp();
  // The widest block starts late, and its copies need not wait for the codebook. Any other starts beside the
  // preparation, whose reads of x its prefetches would hold up if they came sooner.
  COLUMNS == 256 ? arrive_at_barrier<THREADS + 128>() : wait_at_barrier<THREADS + 128>();
  const u32 batches = team < args.teams ? count_batches(args) : 0;
  Ring ring(args, team, of_digits);
  Job job(args, batches, team, 0);
  if (!of_digits && is_elected()) {
    prefetch_tensor_maps(job.codes(args));
    for (u32 k = 0, step = job.step; k < args.lead && step < args.steps; ++k, step += job.stride)
      tma_prefetch(job.codes(args), job.stored_top, 16 * BITS * step);
  }
  pdl_wait();
  for (u32 copies = 0; job.stride; job = Job(args, batches, team, job.round + 1))
    for (u32 step = job.step; step < args.steps; step += job.stride)
      for (int half = 0; half < 2; half += of_digits ? STAGE_HALVES : 2, ring.turn()) {
        const char* digits = args.source.digits + (2 * (job.batch * args.steps + step) + half) * HALF_BYTES;
        mbarrier_wait(ring.phase ^ 1, ring.empty(ring.stage));
        // Were all blocks to fill their rings at once, some would wait microseconds for their first stage.
        if (copies++ == 1) mbarrier_wait(0, ring.full(0));
        if (of_digits && is_elected()) tma_copy(ring.bytes(), digits, DIGIT_BYTES, ring.full(ring.stage));
        if (!of_digits && is_elected())
          tma_load(*reinterpret_cast<Tile*>(ring.bytes()), job.codes(args), job.stored_top, 16 * BITS * step,
                   ring.full(ring.stage), 16 * args.team_warps);
      }
}

struct Consumer {
  static constexpr int READS = Piece::WORDS / Piece::AT_ONCE;
  Ring codes, digits;
  int places[2][READS];  // of the codes in the lane's first row, for each half

  DEVICE Consumer(const GemmArgs& args, u32 team, u32 rank) : codes(args, team, false), digits(args, team, true) {
#pragma unroll
    for (int k = 0; k < 2 * READS; ++k) {
      const int offset = sizeof(Piece) * (k / READS * 4 + lane() % 4) + k % READS * 4;
      const int place = Tile::place_of(16 * rank + own_row(), offset / 16) + offset % 16;
      places[k / READS][k % READS] = __shfl_sync(ALL_LANES, place, lane());
    }
  }

  DEVICE void read(Piece (&pieces)[2], int half) const {
    using Words = Run<u32, Piece::AT_ONCE>;
#pragma unroll
    for (int row = 0; row < 2; ++row)
#pragma unroll
      for (int k = 0; k < READS; ++k)
        reinterpret_cast<Words*>(pieces[row].words)[k] =
            *reinterpret_cast<Words*>(codes.bytes() + (places[half][k] ^ Tile::place_of(row, 0)));
  }

  DEVICE void add_steps(int (&sums)[4 * CHUNKS], const Job& job, u32 steps) {
#pragma unroll 1
    for (u32 step = job.step; step < steps; step += job.stride) {
      codes.wait();
      add_half(sums, 0, step == job.step), add_half(sums, 1, false);
    }
    wgmma_wait_all(sums);
    if (job.stride == 1) digits.release_previous();
  }

  DEVICE void add_half(int (&sums)[4 * CHUNKS], int half, bool is_first) {
    Piece pieces[2];
    read(pieces, half);
    Octet weights[PIECE][2];
#pragma unroll
    for (int k = 0; k < 2 * PIECE; ++k) {
      Octet& bytes = weights[k / 2][k % 2] = pieces[k % 2].weights(k / 2);
      keep_in_register(reinterpret_cast<int&>(bytes.first)), keep_in_register(reinterpret_cast<int&>(bytes.second));
    }
    const bool opens_stage = half % STAGE_HALVES == 0;
    if (opens_stage) digits.wait();
    const char* tile = digits.bytes() + half % STAGE_HALVES * HALF_BYTES;
    wgmma_fence();
#pragma unroll
    for (int block = 0; block < PIECE; ++block) wgmma_int8(sums, weights[block][0], weights[block][1], tile, block);
    wgmma_commit();
    if (half) codes.turn(), codes.release_previous();
    wgmma_wait_previous();
    if (opens_stage && !is_first) digits.release_previous();
    if (half || STAGE_HALVES == 1) digits.turn();
  }
};

DEVICE void consume(const GemmArgs& args, u32 warp) {
  TileSums::expect_sums(args, shared().has_sums[warp]);
  const Codewords codewords;
  const u32 batches = count_batches(args);
  raise_registers<(3 * REGISTERS - PRODUCER_REGISTERS) / 16 * 8>();
  const u32 team = warp >= u32(args.team_warps), rank = warp - team * u32(args.team_warps);
  Consumer consumer(args, team, rank);
  Job job(args, batches, team, 0);
  codewords.share();
  wait_at_barrier<THREADS + 128>();
  pdl_wait();
#pragma unroll 1
  for (; job.stride; job = Job(args, batches, team, job.round + 1)) {
    int sums[4 * CHUNKS] = {};
    TileSums tile{args, job, team, rank, shared().has_sums[warp]};
    tile.prefetch_factors(shared().scales_sinks[threadIdx.x / 4], shared().terms_sinks[threadIdx.x]);
    consumer.add_steps(sums, job, args.steps);
    tile.finish(sums);
  }
}

extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) __maxnreg__(REGISTERS)
    lattice_gemm_sm90(const __grid_constant__ GemmArgs args) {
  const u32 warp = uniform(threadIdx.x / 32);
  pdl_launch_dependents();
  if (warp >= THREADS / 32) {
    lower_registers<PRODUCER_REGISTERS>();
    produce(args, warp % 4 / 2, warp % 2);
  } else {
    consume(args, warp);
  }
}
