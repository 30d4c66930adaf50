// What the kernels that write digits to global memory portion. The product waits for them, and one multiprocessor takes
// microseconds over a long vector. So on Hopper a CLUSTER of blocks shares out a vector's segments. They agree on its
// largest value, and the first adds up their offsets.
#include "_runtime/ptx/pdl.cuh"
#include "lattice/_cuda/digits.cuh"

struct PrepareArgs {
  VectorsArgs source;
  i64 columns;  // of a batch: the vectors that a block of the product takes
  i64 length;  // of a column
};

// A block's part of its vector.
struct Portion {
  u32 vector = blockIdx.x / CLUSTER, rank = blockIdx.x % CLUSTER, first_segment, segments, first_column;
  char* digits;  // of the batch

  DEVICE explicit Portion(const PrepareArgs& args) {
    const u32 all = segments_of(args.source), per_batch = u32(args.columns) / DIGITS, batch = vector / per_batch;
    first_segment = all * rank / CLUSTER, segments = all * (rank + 1) / CLUSTER - first_segment;
    first_column = (vector - batch * per_batch) * DIGITS;
    digits = args.source.digits + batch * args.columns * args.length;
  }

  // It is null for a gap in an expert's batch.
  DEVICE Element* x(const VectorsArgs& source) const {
    const int place = place_of(source, vector);
    if (place < 0) return nullptr;
    return source.x + (source.repeats > 1 ? place / u32(source.repeats) : place) * source.x_stride;
  }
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

// It follows a barrier after the last offsets.
DEVICE void write_terms(const VectorsArgs& source, const Portion& portion, Shared& shared) {
  if (threadIdx.x) return;
  shared.add_offsets(portion.rank);
  if (portion.rank == 0) source.terms[portion.vector] = shared.summary.terms(source.rotation);
}
