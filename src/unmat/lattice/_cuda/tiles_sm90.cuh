// How gemm_sm90.cu's tiles are dealt out. Blocks take them in rounds. If the last round has too few, the two blocks of
// a cluster share each, and take its steps of 256 coordinates in turn. So do a block's two teams, if it has two, which
// needs there to be only one round.
#include "_runtime/ptx/wgmma_int8.cuh"
#include "lattice/_cuda/operands.cuh"

// In shared memory, the teams' rings of codes come before their rings of digits.
constexpr int MAX_STAGES = 6, CODE_STAGES = 4, CODES_AT = 34 * 1024, DIGITS_AT = CODES_AT + CODE_STAGES * 128 * 128;
constexpr int VECTORS = COLUMNS / 2, CHUNKS = COLUMNS / 8;  // Of a chunk, a lane has two rows and one vector.

struct GemmArgs {
  TensorMap first_codes;
  TensorMap second_codes;
  TensorMap third_codes;
  MatricesArgs matrices;
  VectorsArgs source;
  i64 blocks;
  i64 batches;
  i64 row_blocks;
  i64 steps;
  i64 team_warps;
  i64 teams;
  i64 digit_stages;
  i64 lead;  // steps of codes that a team asks L2 for before it starts
};

// A team's share of a round's tile.
struct Job {
  u32 round, batch, matrix, top, stored_top, step, stride;  // Past the last round, the stride is 0.

  DEVICE Job(const GemmArgs& args, u32 batches, u32 team, u32 round) : round(round) {
    const u32 taken = round * u32(args.blocks);
    const int left = batches * u32(args.row_blocks) - taken;
    const u32 is_shared = left <= int(args.blocks) / 2, own = blockIdx.x >> is_shared;
    const bool exists = int(own) < left;
    const u32 tile = exists ? taken + own : 0, row_block = tile / max(batches, 1u);
    batch = tile - row_block * batches, matrix = matrix_of(args.matrices, row_block);
    top = 16 * (row_block - u32(of(args).first_block)) * u32(args.team_warps);
    stored_top = top + uniform(expert_of(args.source, batch)) * u32(of(args).rows);
    step = exists ? (team << is_shared) + (blockIdx.x & is_shared) : args.steps;
    stride = exists ? u32(args.teams) << is_shared : 0;
  }

  DEVICE const MatrixArgs& of(const GemmArgs& args) const { return (&args.matrices.first)[matrix]; }
  DEVICE const TensorMap& codes(const GemmArgs& args) const { return (&args.first_codes)[matrix]; }
};

// Of a warp's 16, a lane's two rows are neighbours, so that it writes whole sectors of y. Those of the next quad lie 4
// further on, where the swizzle puts their codes in the other banks.
DEVICE int own_row() { return lane() / 2 & 8 | lane() & 4 | lane() / 4 & 2; }
