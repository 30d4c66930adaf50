// Writes vectors' digits to global memory, when each block of the product has too many to make.
// The product waits for it, and one multiprocessor takes microseconds over a long vector. So on Hopper a CLUSTER of
// blocks shares out a vector's segments. They agree on its largest value, and the first adds up their offsets.
#include "_runtime/ptx/pdl.cuh"
#include "_runtime/ptx/tma.cuh"

#define WARPS (blockDim.x / 32)
#include "lattice/_cuda/converter.cuh"

struct PrepareArgs {
  VectorsArgs source;
  i64 columns;  // of a batch: the vectors that a block of the product takes
  i64 length;  // of a column
};

#if TILED
// As wgmma reads them: a swizzled tile for each 128 coordinates, whose quarters go to the lanes of a quad.
struct Layout {
  char* bytes;
  int columns;

  // The lanes that hold the quarters' blocks trade words, so that each can write a whole piece.
  DEVICE void write(u32 block, int first_column, const Octet (&digits)[2]) const {
    u32 words[4] = {digits[0].first, digits[0].second, digits[1].first, digits[1].second};
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int bit = 1 + k / 2, place = k < 2 ? 2 * k : k - 2;
      u32 &low = words[place], &high = words[place + bit];
      const bool is_high = lane() & 4 * bit;
      const u32 received = __shfl_xor_sync(ALL_LANES, is_high ? low : high, 4 * bit);
      low = is_high ? received : low, high = is_high ? high : received;
    }
    const int place = Tile::place_of(first_column + lane() / 8 % 2, block % 4 * 2 + lane() / 4 % 2);
    auto& piece = *reinterpret_cast<Run<u32, 4>*>(bytes + (block / 16 * 128 * columns + place));
    piece = {words[0], words[1], words[2], words[3]};
  }
};
#else
using Layout = Digits;
#endif

#if CLUSTER > 1
#include "_runtime/ptx/cluster.cuh"
#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)

// Any stage follows it.
struct Shared {
  Summary summary;
  Run<float, DIGITS> offsets[CLUSTER];  // from each block, as the words that messages are made of
  Run<float, 2> largest[CLUSTER];
  Mbarrier compared, added;

  DEVICE void start() {
    if (threadIdx.x == 0)
      summary = {}, mbarrier_expect_bytes(compared, sizeof largest), mbarrier_expect_bytes(added, sizeof offsets);
    start_cluster();
  }

  DEVICE void agree_on_largest(int rank) {
    if (threadIdx.x < CLUSTER) {
      const float own[2] = {__uint_as_float(summary.largest)};
      send<2>(threadIdx.x, largest + rank, own, compared);
      wait_for_cluster_at<CLUSTER>(compared);
      atomicMax(&summary.largest, u32(__float_as_int(largest[threadIdx.x].at[0])));
    }
    __syncthreads();
  }

  // For one thread of each block.
  DEVICE void add_offsets(int rank) {
    send<DIGITS>(0, offsets + rank, reinterpret_cast<const float*>(summary.offsets), added);
    if (rank) return;
    wait_for_cluster_at<1>(added);
    for (int block = 1; block < CLUSTER; ++block)
      for (int digit = 0; digit < DIGITS; ++digit) summary.offsets[digit] += __float_as_int(offsets[block].at[digit]);
  }
};
#else
#define IN_CLUSTERS

struct Shared {
  Summary summary;

  DEVICE void start() {
    if (threadIdx.x == 0) summary = {};
    __syncthreads();
  }

  DEVICE void agree_on_largest(int) {}
  DEVICE void add_offsets(int) {}
};
#endif

extern "C" __global__ void IN_CLUSTERS __maxnreg__(48) prepare_vectors(const __grid_constant__ PrepareArgs args) {
  const VectorsArgs& source = args.source;
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const u32 vector = blockIdx.x / CLUSTER, rank = blockIdx.x % CLUSTER, segments = segments_of(source);
  const u32 first = segments * rank / CLUSTER, own = segments * (rank + 1) / CLUSTER - first;
  const u32 per_batch = u32(args.columns) / DIGITS, batch = vector / per_batch;
  const Layout layout = {source.digits + batch * args.columns * args.length, int(args.columns)};
  pdl_launch_dependents();
  shared.start();
  pdl_wait();
  const int place = place_of(source, vector);
  if (place < 0) return;
  const Element* x = source.x + (source.repeats > 1 ? place / u32(source.repeats) : place) * source.x_stride;
  float* stage = source.stage ? source.stage + (i64(vector) * segments + first) * SEGMENT
                              : reinterpret_cast<float*>(&shared + 1);
  const Converter converter = {source, x, 1, stage, &shared.summary, first, own};
  converter.mix_runs();
  converter.mix_segments();
  shared.agree_on_largest(rank);
  converter.write(layout, (vector - batch * per_batch) * DIGITS, args.length);
  if (threadIdx.x) return;
  shared.add_offsets(rank);
  if (rank == 0) source.terms[vector] = shared.summary.terms(source.rotation);
}
