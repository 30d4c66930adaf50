// HierarchicalQuantizer.encode, a thread to a block. It works in doubles, as reference.py does.
#include "lattice/_nested/_cuda/nearest.cuh"
#include "lattice/_nested/_cuda/code.cuh"

using Source = Run<ELEMENT, DIMENSION>;

struct EncodeArgs {
  UnitsArgs units;
  const Source* x;
  Codes* codes;
  i64 total;
  double reach;  // No codes stand for a coordinate beyond it.
};

// The digits are the point's coefficients in the basis of _geometry.py, which are sums of its last coordinates.
DEVICE int index_of(const Point& point) {
  const auto digit = [](double coefficient) { return (int(coefficient) % Q + Q) % Q; };
  const double shift = DIMENSION == 8 ? point.at[DIMENSION - 1] : 0;
  int index = digit(2 * shift);
  double sum = 0;
#pragma unroll
  for (int k = DIMENSION - 1 - (DIMENSION == 8); k >= 0; --k) {
    sum += point.at[k] - shift;
    index = Q * index + digit(k == 0 && DIMENSION > 1 ? sum / 2 : sum);
  }
  return index;
}

// Says whether the levels hold all of the point.
DEVICE bool fits(Point x, double unit, Codes& codes) {
#pragma unroll
  for (double& value : x.at) value /= unit;
  Point point = nearest(x, 1);
#pragma unroll
  for (int level = 0; level < LEVELS; ++level) codes.indices[level] = index_of(point), point = nearest(point, Q);
  return largest_of(point) == 0;
}

extern "C" __global__ void __launch_bounds__(128) encode_nested(const __grid_constant__ EncodeArgs args) {
  const i64 block = blockIdx.x * 128LL + threadIdx.x;
  if (block >= args.total) return;
  const Point x = point_of(args.x[block]);
  const double largest = largest_of(x);
  Codes codes = {{}, -1};
  while (largest < 0x1p128) {
    const double unit = unit_after<double>(args.units, ++codes.retries);
    if (largest <= args.reach * unit && fits(x, unit, codes)) break;
  }
  args.codes[block] = codes;
}
