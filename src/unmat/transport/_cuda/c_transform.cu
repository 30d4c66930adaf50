// A warp takes a line, and leaves at once unless the line is chosen, so the host need not ask which are.
#include "transport/_cuda/c_transform.cuh"

struct TransformArgs {
  LinesArgs all;
  const u8* chosen;
  i64 chosen_batch_stride;
  i64 chosen_line_stride;
  double* minima;  // [B, lines]
  double* means;  // the minima again, if there is no field
  i64 problems;
};

extern "C" __global__ void __launch_bounds__(128) c_transform(const __grid_constant__ TransformArgs args) {
  const Line line{args.all, blockIdx.x * 4LL + threadIdx.x / 32};
  if (line.problem >= args.problems) return;
  const bool is_chosen = args.chosen[line.problem * args.chosen_batch_stride + line.within * args.chosen_line_stride];
  const Transform found = is_chosen ? line.transform([](double potential) { return potential; }) : Transform{};
  if (lane() > 0) return;
  args.minima[line.number] = found.minimum;
  if (args.all.terms) args.means[line.number] = found.mean;
}
