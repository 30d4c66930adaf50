// Puts the scales back into a product that was kept in range without them, and adds the bias.
#include "_core/kernels/rows.cuh"

using Element = ELEMENT;

struct RescaleTask {
  Element* y;
  const float* divisors;  // one for each vector
  float* scales;  // or null, if the product has them
  Element* bias;  // or null
  i64 outputs;
  i64 parts;  // blocks to a vector
};

extern "C" __global__ void __launch_bounds__(128) rescale_product(const __grid_constant__ RescaleTask task) {
  const i64 vector = blockIdx.x / u32(task.parts), first = (blockIdx.x % u32(task.parts) * 128LL + threadIdx.x) * 8;
  const float divisor = task.divisors[vector];
  if (first >= task.outputs || (divisor == 1 && !task.scales && !task.bias)) return;
  const Row<Element> y = {task.y + vector * task.outputs, task.outputs}, bias = {task.bias, task.bias ? task.outputs : 0};
  const Row<float> scales = {task.scales, task.scales ? task.outputs : 0};
  const Eight<Element> found = y.read(first, y.is_plain(first, 8)), added = bias.read(first, bias.is_plain(first, 8));
  const Eight<float> factors = scales.read(first, scales.is_plain(first, 8));
  float results[8];
#pragma unroll
  for (int k = 0; k < 8; ++k) results[k] = found[k] * divisor * (task.scales ? factors[k] : 1) + added[k];
  y.write<8>(first, results, y.is_plain(first, 8));
}
