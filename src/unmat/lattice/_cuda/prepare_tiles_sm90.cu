// Writes half-precision vectors' digits for gemm_sm90.cu: a swizzled tile for each 128 coordinates.
// With many vectors the count of instructions is the ceiling, so a warp keeps a whole segment in registers. Seen as a
// 32 x 32 matrix, it is mixed along its rows, turned in shared memory, and mixed along its columns. Those are the
// additions of converter.cuh in their order, so the digits are the same.
#include "_runtime/ptx/tma.cuh"
#include "lattice/_cuda/preparation.cuh"

constexpr int PITCH = 36, TURNING_BYTES = 4 * 32 * PITCH;  // The padding keeps a warp's writes in different banks.
constexpr int MAX_WARPS = 16;

// What a lane's row is multiplied by. It is worked out while the last kernel ends.
struct RowFactors {
  u32 signs[2];  // of 16 coordinates each, with the odd ones in the high half
  float scale;

  DEVICE RowFactors(const RotationArgs& rotation, u32 place) {
    const u32 bits = rotation.mixes ? word(mixed(rotation.seed), place >> 6) >> place % 64 : 0;
    signs[0] = bits & 0xffff | (bits & 0xfffe) << 15, signs[1] = bits >> 16 | (bits & 0xfffe0000) >> 1;
    scale = transform_scale<HEADROOM, float>(transform_levels(rotation, place));
  }
};

DEVICE void read_row(float (&values)[32], const Row<Element>& x, u32 place, const RowFactors& factors) {
  Eight<Element> stored[4];
  if (x.is_plain(place, 32)) {
#pragma unroll
    for (int k = 0; k < 4; ++k) stored[k] = x.read(place + 8 * k, true);
  } else {
#pragma unroll
    for (int k = 0; k < 4; ++k) stored[k] = read_block(x, place + 8 * k);
  }
#pragma unroll
  for (int k = 0; k < 16; ++k) stored[k / 4].at[k % 4] ^= factors.signs[k / 8] << 15 - k % 8 * 2 & 0x80008000;
#pragma unroll
  for (int k = 0; k < 32; ++k) values[k] = stored[k / 8][k % 8];
}

DEVICE void mix_row(float (&values)[32], float scale) {
#pragma unroll
  for (int k = 0; k < 32; k += 2) scaled_butterfly(values[k], values[k + 1], scale);
#pragma unroll
  for (int k = 32; k < 160; ++k)
    if (!(k % 32 >> k / 32 & 1)) butterfly(values[k % 32], values[k % 32 + (1 << k / 32)]);
}

DEVICE void turn(float (&values)[32], float* matrix) {
#pragma unroll
  for (int k = 0; k < 32; k += 4)
    reinterpret_cast<Run<float, 4>*>(matrix + PITCH * lane())[k / 4] = {values[k], values[k + 1], values[k + 2],
                                                                        values[k + 3]};
  __syncwarp();
#pragma unroll
  for (int k = 0; k < 32; ++k) values[k] = matrix[PITCH * k + lane()];
}

// In a short segment, a level has only those of its groups that lie wholly within the `length`.
DEVICE void mix_column(float (&values)[32], int length) {
#pragma unroll
  for (int k = 0; k < 160; ++k) {
    const int row = k % 32, apart = 1 << k / 32;
    if (!(row & apart) && 32 * (row | 2 * apart - 1) < length) butterfly(values[row], values[row + apart]);
  }
}

// A lane has a tile's coordinate in each quarter, and wgmma wants words of four adjacent ones, by quarter. So each quad
// transposes its 4 x 4 pairs of digits.
struct QuadTurn {
  bool is_high = lane() & 2, is_odd = lane() & 1;
  u32 halves = is_high ? 0x1054 : 0x5410, bytes = is_odd ? 0x2604 : 0x6240;

  DEVICE void operator()(const u32 (&raised)[4], u32 (&words)[DIGITS]) const {
    const u32 early = __byte_perm(raised[0], raised[1], 0x5410), late = __byte_perm(raised[2], raised[3], 0x5410);
    const u32 own = is_high ? late : early, other = __shfl_xor_sync(ALL_LANES, is_high ? early : late, 2);
    const u32 kept = __byte_perm(own, other, halves + 0x2222 * is_odd);
    const u32 received = __shfl_xor_sync(ALL_LANES, __byte_perm(own, other, halves + 0x2222 * !is_odd), 1);
    words[0] = __byte_perm(kept, received, bytes), words[1] = __byte_perm(kept, received, bytes + 0x1111);
  }
};

DEVICE void write_tiles(float (&values)[32], const PrepareArgs& args, const Portion& portion, u32 start,
                        Summary& summary) {
  constexpr int TILES = SEGMENT / 128;
  DigitMaker maker(summary);
  if (maker.lift != 1)
#pragma unroll
    for (float& value : values) value *= maker.lift;
  const QuadTurn quad_turn;
  const u32 offsets = lane() & 4 ? packed_offsets(4) : packed_offsets(0);
  u32 words[TILES][DIGITS];
  maker.offsets[0] = maker.offsets[1] = u32(-TILES) * __dp4a(RAISED, offsets, 0u);
#pragma unroll
  for (int tile = 0; tile < TILES; ++tile) {
    u32 raised[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) raised[k] = raised_digits(values[4 * tile + k], maker.factor);
    quad_turn(raised, words[tile]);
#pragma unroll
    for (int digit = 0; digit < DIGITS; ++digit)
      maker.offsets[digit] = __dp4a(words[tile][digit], offsets, u32(maker.offsets[digit]));
  }
  const u32 tile_words = 32 * u32(args.columns), tiles = (u32(args.length) - start) / 128;
  u32* first = reinterpret_cast<u32*>(portion.digits) + (start / 128 * tile_words + lane() % 4);
  u32* columns[DIGITS] = {first + Tile::place_of(portion.first_column, lane() / 4) / 4,
                          first + Tile::place_of(portion.first_column + 1, lane() / 4) / 4};
#pragma unroll
  for (int k = 0; k < DIGITS * TILES; ++k) {
    if (k % 4 == 0 && k / DIGITS >= tiles) break;  // The length is a multiple of two tiles.
    columns[k % DIGITS][k / DIGITS * tile_words] = words[k / DIGITS][k % DIGITS] ^ RAISED;
  }
  maker.add_offsets(summary);
}

extern "C" __global__ void IN_CLUSTERS __maxnreg__(48) prepare_tiles(const __grid_constant__ PrepareArgs args) {
  const VectorsArgs& source = args.source;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const Portion portion(args);
  const u32 warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), start = SEGMENT * (portion.first_segment + warp);
  const RowFactors factors(source.rotation, start + 32 * lane());
  pdl_launch_dependents();
  shared.start();
  pdl_wait();
  Element* x = portion.x(source);
  if (!x) return;

  float values[32];
  if (warp < portion.segments) {
    read_row(values, {x, source.rotation.features}, start + 32 * lane(), factors);
    if (source.rotation.mixes) mix_row(values, factors.scale);
    turn(values, reinterpret_cast<float*>(&shared + 1) + warp * (TURNING_BYTES / 4));
    const int length = source.rotation.mixes ? segment_length(source.rotation, start) : 0;
    length == SEGMENT ? mix_column(values, SEGMENT) : mix_column(values, length);
    u32 doubled = 0;  // The addition drops the sign, and is part of the comparison's instruction.
#pragma unroll
    for (float value : values) doubled = max(doubled, 2 * u32(__float_as_int(value)));
    shared.summary.include(doubled / 2);
  }
  __syncthreads();
  shared.agree_on_largest(portion.rank);
  if (warp < portion.segments) write_tiles(values, args, portion, start, shared.summary);
  __syncthreads();
  write_terms(source, portion, shared);
}
