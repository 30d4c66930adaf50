// Puts the scales of both sides back into a float16 product that was kept in range without them, and adds the bias.
#include "_core/kernels/rows.cuh"

struct RescaleTask {
  Half* y;
  const float* divisors;  // one for each vector
  float* scales;
  Half* bias;  // or null
  i64 outputs;
  i64 parts;  // blocks to a vector
};

extern "C" __global__ void __launch_bounds__(128) rescale_product(const __grid_constant__ RescaleTask task) {
  const i64 vector = blockIdx.x / u32(task.parts), first = (blockIdx.x % u32(task.parts) * 128LL + threadIdx.x) * 8;
  if (first >= task.outputs) return;
  const Row<Half> y = {task.y + vector * task.outputs, task.outputs}, bias = {task.bias, task.bias ? task.outputs : 0};
  const Row<float> scales = {task.scales, task.outputs};
  const Eight<Half> found = y.read(first, y.is_plain(first, 8)), added = bias.read(first, bias.is_plain(first, 8));
  const Eight<float> factors = scales.read(first, scales.is_plain(first, 8));
  float results[8];
#pragma unroll
  for (int k = 0; k < 8; ++k) results[k] = found[k] * task.divisors[vector] * factors[k] + added[k];
  y.write<8>(first, results, y.is_plain(first, 8));
}
