// Adds up each token's experts' outputs under the router's weights, in one pass and with one rounding.
#include "_core/_cuda/rows.cuh"

using Element = ELEMENT;
using Weight = WEIGHT;

struct CombineArgs {
  Element* outputs;  // [tokens, top_k, width]
  const Weight* weights;  // [tokens, top_k]
  Element* y;  // [tokens, width]
  i64 top_k;
  i64 width;
  i64 parts;  // blocks to a token
};

extern "C" __global__ void __launch_bounds__(128) combine_experts(const __grid_constant__ CombineArgs args) {
  const i64 token = blockIdx.x / u32(args.parts), first = (blockIdx.x % u32(args.parts) * 128LL + threadIdx.x) * 8;
  if (first >= args.width) return;
  float sums[8] = {};
#pragma unroll 4
  for (i64 pair = token * args.top_k; pair < (token + 1) * args.top_k; ++pair) {
    const Row<Element> row = {args.outputs + pair * args.width, args.width};
    const Eight<Element> found = row.read(first, row.is_plain(first, 8));
    const float weight = widened(args.weights[pair]);
#pragma unroll
    for (int k = 0; k < 8; ++k) sums[k] += weight * found[k];
  }
  const Row<Element> y = {args.y + token * args.width, args.width};
  y.write<8>(first, sums, y.is_plain(first, 8));
}
