// Writes vectors' digits to global memory, when each block of the product has too many to make.
// The product waits for it, and one multiprocessor takes microseconds over a long vector. So on Hopper a CLUSTER of
// blocks shares out a vector's segments. They agree on its largest value, and the first adds up their offsets.
#include "_runtime/ptx/pdl.cuh"
#include "lattice/_cuda/digits.cuh"

struct PrepareArgs {
  VectorsArgs source;
  Pair* digits;
  Summary* summaries;
  float* stage;  // or null, if shared memory has room
  i64 columns;  // of a batch: the vectors that a block of the product takes
  i64 batch_pairs;
};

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

extern "C" __global__ void IN_CLUSTERS __launch_bounds__(THREADS)
    prepare_vectors(const __grid_constant__ PrepareArgs args) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());
  const u32 vector = blockIdx.x / CLUSTER, rank = blockIdx.x % CLUSTER, segments = segments_of(args.source);
  const u32 first = segments * rank / CLUSTER, own = segments * (rank + 1) / CLUSTER - first;
  const u32 columns = args.columns, per_batch = columns / DIGITS;
  pdl_launch_dependents();
  shared.start();
  pdl_wait();
  const Digits digits = {args.digits + vector / per_batch * args.batch_pairs, int(columns)};
  float* stage = args.stage ? args.stage + (i64(vector) * segments + first) * SEGMENT
                            : reinterpret_cast<float*>(&shared + 1);
  const Element* x = args.source.x + vector * args.source.x_stride;
  const Converter converter = {args.source, x, 1, stage, &shared.summary, first, own};
  converter.mix_runs();
  converter.mix_segments();
  shared.agree_on_largest(rank);
  converter.write(digits, vector % per_batch * DIGITS);
  if (threadIdx.x) return;
  shared.add_offsets(rank);
  if (rank == 0) args.summaries[vector] = shared.summary;
}
