// Writes vectors' digits to global memory, a block to a vector, when each block of the product has too many to make.
#include "_runtime/streaming.cuh"
#include "lattice/kernels/digits.cuh"

struct PrepareTask {
  VectorsTask source;
  Pair* digits;
  Summary* summaries;
  float* stage;  // or null, if shared memory has room
  i64 columns;  // of a batch: the vectors that a block of the product takes
  i64 batch_pairs;
};

extern "C" __global__ void __launch_bounds__(THREADS) prepare_vectors(const __grid_constant__ PrepareTask task) {
  Summary* summary = reinterpret_cast<Summary*>(shared_memory());
  const u32 columns = task.columns, per_batch = columns / DIGITS;
  let_next_kernel_start();
  if (threadIdx.x == 0) *summary = {};
  __syncthreads();
  wait_for_earlier_kernels();
  const Digits digits = {task.digits + blockIdx.x / per_batch * task.batch_pairs, int(columns)};
  const i64 padded = (task.source.rotation.width + SEGMENT - 1) & -SEGMENT;
  float* stage = task.stage ? task.stage + blockIdx.x * padded : reinterpret_cast<float*>(summary + 1);
  const Converter converter = {task.source, task.source.x + blockIdx.x * task.source.x_stride, 1, stage, summary};
  converter.mix_runs();
  converter.mix_segments();
  converter.write(digits, blockIdx.x % per_batch * DIGITS);
  if (threadIdx.x == 0) task.summaries[blockIdx.x] = *summary;
}
