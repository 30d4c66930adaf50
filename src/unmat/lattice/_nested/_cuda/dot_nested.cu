// HierarchicalQuantizer.dot, and with CODED queries coded_dot: index, look up and sum in one launch, in a fixed order.
// The pairs of a query and a row of codes fill three dimensions. A thread block takes rows at one place of the first
// two. A few lanes share a row, or for long rows a block or several do.
// Codewords are READ where they are or COPIED to shared memory. If many rows meet one short query, its products with
// all codewords are TABLED there instead: the one-sided table, or for a coded query its rows of the two-sided one.
#include "_core/_cuda/groups.cuh"
#include "_runtime/ptx/pdl.cuh"
#include "lattice/_nested/_cuda/code.cuh"

enum Lookup { READ, COPIED, TABLED };

using Element = ELEMENT;
using Real = RealOf<Element>;
using Values = Run<Real, DIMENSION>;

#if CODED
using Query = Codes;
#else
using Query = Run<Element, DIMENSION>;
#endif

// The strides of the operands count blocks.
struct AxisArgs {
  i64 size;
  i64 query_stride;
  i64 codes_stride;
  i64 result_stride;
};

struct DotArgs {
  UnitsArgs units;
  const Codeword* codebook;
  const Query* queries;
  const Codes* codes;
  Element* results;
  double* partials;  // [results, parts], if there are several
  u32* arrivals;  // for each result, zeroed
  AxisArgs outer;
  AxisArgs middle;
  AxisArgs rows;
  i64 blocks;
  i64 lanes;  // a power of two up to 32, or all of the threads
  i64 tiles;  // thread blocks that take turns down the rows
  i64 parts;  // and along them
};

DEVICE Values values_of(const Query query, const Codeword* codebook, const UnitsArgs& units) {
#if CODED
  return query.decoded<Real>(codebook, units);
#else
  Values values;
#pragma unroll
  for (int k = 0; k < DIMENSION; ++k) values.at[k] = widened(query.at[k]);
  return values;
#endif
}

template <class Other>
DEVICE Real dot(const Values& values, const Other other) {
  Real sum = 0;
#pragma unroll
  for (int k = 0; k < DIMENSION; ++k) sum += values.at[k] * other.at[k];
  return sum;
}

DEVICE Real* tables() { return reinterpret_cast<Real*>(shared_memory() + GROUP_BYTES); }

DEVICE void fill_tables(const DotArgs& args, const Query* query) {
#pragma unroll 4
  for (int at = threadIdx.x; at < args.blocks * ENTRIES; at += blockDim.x)
    tables()[at] = dot(values_of(query[at / ENTRIES], args.codebook, args.units), args.codebook[at % ENTRIES]);
  __syncthreads();
}

DEVICE Real looked_up(const Codes& codes, int block) {
  Real sum = 0;
#pragma unroll
  for (int level = LEVELS - 1; level >= 0; --level) sum = Q * sum + tables()[block * ENTRIES + codes.index(level)];
  return sum;
}

// The whole thread block has shared the row. Of its parts, the one that ends last adds them all.
DEVICE void finish_long_row(const DotArgs& args, Block& block, double sum, i64 place, int part) {
  sum = block.sum(sum);
  if (args.parts > 1) {
    volatile double* partials = args.partials + place * args.parts;
    bool is_last = false;
    if (threadIdx.x == 0) {
      partials[part] = sum;
      __threadfence();
      is_last = atomicAdd(args.arrivals + place, 1u) == args.parts - 1;
      __threadfence();
    }
    if (!__syncthreads_or(is_last)) return;
    sum = 0;
    for (int other : block.share(args.parts)) sum += partials[other];
    sum = block.sum(sum);
  }
  if (threadIdx.x == 0) round_to(args.results[place], Real(sum));
}

extern "C" __global__ void __launch_bounds__(512, 2) dot_nested(const __grid_constant__ DotArgs args) {
  const u32 parts = args.parts, tiles = args.tiles, lanes = args.lanes, shift = __ffs(lanes) - 1;
  const u32 part = blockIdx.x % parts, tile = blockIdx.x / parts % tiles, place = blockIdx.x / parts / tiles;
  const i64 outer = place / u32(args.middle.size), middle = place % u32(args.middle.size);
  const Query* queries = args.queries + outer * args.outer.query_stride + middle * args.middle.query_stride;
  const Codes* codes = args.codes + outer * args.outer.codes_stride + middle * args.middle.codes_stride;
  const i64 first_result = outer * args.outer.result_stride + middle * args.middle.result_stride;
  const u32 groups = blockDim.x >> shift, group = threadIdx.x >> shift, own = threadIdx.x & lanes - 1;
  Block block;
  pdl_launch_dependents();
  pdl_wait();
  const Codeword* codebook = LOOKUP == COPIED ? copied(args.codebook, shared_memory() + GROUP_BYTES) : args.codebook;
  if (LOOKUP == TABLED) fill_tables(args, queries);

  // A thread has ROWS rows in flight, which also share their query if they have the same.
  for (i64 top = i64(tile) * groups * ROWS; top < args.rows.size; top += i64(tiles) * groups * ROWS) {
    const auto row = [&](int k) { return min(top + k * groups + group, args.rows.size - 1); };
    Real sums[ROWS] = {};
    for (i64 at = part * lanes + own; at < args.blocks; at += parts * lanes) {
      Codes found[ROWS];
#pragma unroll
      for (int k = 0; k < ROWS; ++k) found[k] = codes[row(k) * args.rows.codes_stride + at];
      Values query;
#pragma unroll
      for (int k = 0; k < ROWS; ++k) {
        if (LOOKUP != TABLED && (k == 0 || args.rows.query_stride))
          query = values_of(queries[row(k) * args.rows.query_stride + at], codebook, args.units);
        const Real term = LOOKUP == TABLED ? looked_up(found[k], at) : dot(query, found[k].integers<Real>(codebook));
        sums[k] += term * found[k].factor<Real>(args.units);
      }
    }
#pragma unroll
    for (int k = 0; k < ROWS; ++k) {
      const i64 result = first_result + row(k) * args.rows.result_stride;
      const bool is_inside = top + k * groups + group < args.rows.size;
      if (lanes <= 32) {
        for (int distance = lanes / 2; distance; distance /= 2)
          sums[k] += __shfl_xor_sync(ALL_LANES, sums[k], distance);
        if (own == 0 && is_inside) round_to(args.results[result], sums[k]);
      } else if (is_inside) {
        finish_long_row(args, block, sums[k], result, part);
      }
    }
  }
}
