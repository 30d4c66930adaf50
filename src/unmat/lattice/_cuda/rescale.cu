// Puts the scales back into a product that was kept in range without them, and adds the bias.
#include "_core/_cuda/rows.cuh"

using Element = ELEMENT;

struct RescaleArgs {
  Element* y;
  const float* divisors;  // one for each vector
  float* scales;  // or null, if the product has them
  Element* bias;  // or null
  i64 outputs;
  i64 parts;  // blocks to a vector
};

extern "C" __global__ void __launch_bounds__(128) rescale_product(const __grid_constant__ RescaleArgs args) {
  const i64 vector = blockIdx.x / u32(args.parts), first = (blockIdx.x % u32(args.parts) * 128LL + threadIdx.x) * 8;
  const float divisor = args.divisors[vector];
  if (first >= args.outputs || (divisor == 1 && !args.scales && !args.bias)) return;
  const Row<Element> y = {args.y + vector * args.outputs, args.outputs};
  const Row<Element> bias = {args.bias, args.bias ? args.outputs : 0};
  const Row<float> scales = {args.scales, args.scales ? args.outputs : 0};
  const Eight<Element> found = y.read(first, y.is_plain(first, 8)), added = bias.read(first, bias.is_plain(first, 8));
  const Eight<float> factors = scales.read(first, scales.is_plain(first, 8));
  float results[8];
#pragma unroll
  for (int k = 0; k < 8; ++k) results[k] = found[k] * divisor * (args.scales ? factors[k] : 1) + added[k];
  y.write<8>(first, results, y.is_plain(first, 8));
}
