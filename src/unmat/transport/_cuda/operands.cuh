// What the passes over implicit costs read, in the forms that pack_points.cu and exchange.cuh write.
#include "_runtime/ptx/common.cuh"

// Flags: one plane will do; the last totals are a good guess; skip the problem.
enum Mode { COARSE = 1, STEADY = 2, DONE = 4 };

// Eight bfloat16 numbers that add up to a float exactly, so that a Tensor Core can add it.
struct alignas(16) BiasPlanes {
  u32 pairs[4];

  static DEVICE BiasPlanes of(float x) {
    const auto leading = [](float x) { return u32(__float_as_int(x)) & 0xffff0000u; };
    const float rest = fabsf(x) < float(INF) ? x - __uint_as_float(leading(x)) : 0;
    return {leading(x) | leading(rest) >> 16, leading(rest - __uint_as_float(leading(rest)))};
  }
};

// logsumexp_sm90.cu copies a tile of points in one piece, so they are stored as its products read them:
// [tile, plane, 16 eights of lines, depth / 8, 8 lines, 8 coordinates].
constexpr int TILE_LINES = 128;

DEVICE i64 place_in_tiles(u64 line, u32 plane, u32 along, u32 planes, u32 depth) {
  const u32 within = line % TILE_LINES;
  return (line / TILE_LINES * planes + plane) * (TILE_LINES * depth) +
         (within / 8 * 8 * depth + along / 8 * 64 + within % 8 * 8 + along % 8);
}
