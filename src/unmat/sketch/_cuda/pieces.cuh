// Too few sums to occupy the GPU are each cut in pieces. A warp writes its piece's partial sums, and whichever of
// FAN_IN neighbours finishes last adds theirs up in order, and so on up a tree. So the result repeats, and no warp
// ever waits for another.
#include "sketch/_cuda/product.cuh"

constexpr int FAN_IN = 8;

struct PiecesArgs {
  Real* partials;  // [tiles, count, size]
  u32* arrivals;  // [tiles, count], zeroed
  i64 pieces;
  i64 span;  // of a piece, in the kernel's own steps
};

DEVICE bool is_last_to_arrive(u32* arrivals, int expected) {
  __syncwarp();
  u32 earlier = 0;
  if (lane() == 0) {
    __threadfence();
    earlier = atomicAdd(arrivals, 1u);
    __threadfence();
  }
  __syncwarp();
  return __shfl_sync(ALL_LANES, earlier, 0) == expected - 1;
}

// One warp's piece of a tile of `size` sums, a multiple of 4.
struct Piece {
  const PiecesArgs& args;
  i64 tile;
  int piece, size;

  DEVICE Real* sums_of(int which) const { return args.partials + (tile * args.pieces + which) * size; }
  DEVICE Real* own_sums() const { return sums_of(piece); }

  // Once the warp has written its own sums: returns the totals to one warp of the tile, and null to the others.
  DEVICE const Real* totals() const {
    using Four = Run<Real, 4>;
    const int pieces = args.pieces;
    for (int stride = 1; stride < pieces; stride *= FAN_IN) {
      const int first = piece & -(stride * FAN_IN), count = min(FAN_IN, (pieces - first - 1) / stride + 1);
      if (count == 1) continue;
      // The second member's place serves no other group.
      if (!is_last_to_arrive(args.arrivals + tile * pieces + first + stride, count)) return nullptr;
      Four* sums = reinterpret_cast<Four*>(sums_of(first));
#pragma unroll 1
      for (int at = lane(); at < size / 4; at += 32) {
        Four terms[FAN_IN] = {};
#pragma unroll
        for (int member = 0; member < FAN_IN; ++member)
          if (member < count) terms[member] = sums[at + i64(member * stride) * (size / 4)];
#pragma unroll
        for (int k = 4; k < 4 * FAN_IN; ++k) terms[0].at[k % 4] += terms[k / 4].at[k % 4];
        sums[at] = terms[0];
      }
    }
    __syncwarp();
    return sums_of(0);
  }

  // The same for sums in registers. Returns whether they are now the totals.
  template <int COUNT>
  DEVICE bool complete(Real (&sums)[COUNT]) const {
    if (args.pieces == 1) return true;
    Real* own = own_sums() + lane();
#pragma unroll
    for (int k = 0; k < COUNT; ++k) own[32 * k] = sums[k];
    const Real* all = totals();
    if (!all) return false;
#pragma unroll
    for (int k = 0; k < COUNT; ++k) sums[k] = (all + lane())[32 * k];
    return true;
  }
};
