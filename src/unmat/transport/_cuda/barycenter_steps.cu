// The work between the barycenter's products, on the `Scalings` of _barycenter_products.py.
#include "transport/_cuda/annealing.cuh"

enum Outcome { GOES_ON, ENDS, OUT_OF_RANGE };

constexpr double LEAST_SUM = 0x1p-820;  // The kernel has dropped terms below 2^-900, and no scaling is above 1.

struct Progress { double outcome, error, last_error, was_pushed; };

struct ScalingsArgs {
  const double* histograms;
  const double* weights;
  double* rows;
  double* columns;
  double* tops;
  double* potentials;
  double* push;
  double* pull;
  double* centres;
  Progress* progress;
  i64 count;
  i64 bins;
  i64 accelerates;
  double tolerance;
};

// A block to a histogram. One whose sums have lost digits gets NaN, which the round's end takes as out of range.
extern "C" __global__ void __launch_bounds__(1024) scale_barycenter_rows(const __grid_constant__ ScalingsArgs args) {
  Block block;
  const double* own = args.histograms + blockIdx.x * args.bins;
  double *row = args.rows + blockIdx.x * args.bins, greatest = 0;
  for (int i : block.share(args.bins)) {
    row[i] = own[i] == 0 ? 0 : row[i] > LEAST_SUM ? own[i] / row[i] : INF - INF;
    greatest = greater(greatest, row[i]);
  }
  greatest = block.greatest(greatest);
  for (int i : block.share(args.bins)) row[i] /= greatest;
  if (threadIdx.x == 0) args.tops[blockIdx.x] = log(greatest) - args.tops[blockIdx.x];
}

// A block to a problem, and a thread to the same bins of all its histograms.
extern "C" __global__ void __launch_bounds__(1024) end_barycenter_round(const __grid_constant__ ScalingsArgs args) {
  Block block;
  const Progress before = args.progress[blockIdx.x];
  if (before.outcome != GOES_ON) return;
  const i64 count = args.count, n = args.bins, first = blockIdx.x * count;
  const double* weights = args.weights + first;
  double *tops = args.tops + first, *centre = args.centres + blockIdx.x * n, *sums = args.columns + first * n;
  double *potentials = args.potentials + first * n, *push = args.push + first * n, *pull = args.pull + first * n;

  double slope = 0, error = 0;
  bool in_range = true;
  for (int j : block.share(n)) {
    double log_centre = 0, farthest = 1;
    for (i64 s = 0, at = j; s < count; ++s, at += n) {
      in_range &= sums[at] > LEAST_SUM;
      log_centre += weights[s] * (sums[at] = log(sums[at]) + tops[s]);
    }
    centre[j] = log_centre;
    for (i64 at = j; at < count * n; at += n) farthest = greater(farthest, fabs(log_centre - sums[at] - potentials[at]));
    const double mass = exp(log_centre);
    for (i64 s = 0, at = j; s < count; ++s, at += n) {
      pull[at] = (log_centre - sums[at] - potentials[at]) / farthest;
      slope += weights[s] * mass * pull[at] * (push[at] + pull[at]);
    }
  }
  for (i64 s = 0; s < count; ++s) {
    double own = 0;
    for (int j : block.share(n)) own += fabs(exp(potentials[s * n + j] + sums[s * n + j]) - exp(centre[j]));
    own = block.sum(own);
    error = own > error || own != own ? own : error;
  }
  const Outcome outcome = __syncthreads_or(!in_range) ? OUT_OF_RANGE : error > args.tolerance ? GOES_ON : ENDS;
  const Verdict verdict(error, before.last_error, before.was_pushed);
  const bool pushes = block.sum(slope) > 0 && args.accelerates && verdict.is_slow;
  if (threadIdx.x == 0)
    args.progress[blockIdx.x] = {double(outcome), error, verdict.is_setback ? before.last_error : error, double(pushes)};
  if (outcome != GOES_ON) {
    for (int j : block.share(n)) centre[j] = exp(centre[j]);
    return;
  }
  for (i64 s = 0; s < count; ++s) {
    double top = -INF;
    for (int j : block.share(n)) {
      const i64 at = s * n + j;
      const double taken_back = potentials[at] - push[at];
      push[at] = pushes ? push[at] + (1 + OVERSHOOT) * pull[at] : 0;
      top = greater(top, potentials[at] = verdict.is_setback ? taken_back : centre[j] - sums[at] + push[at]);
    }
    top = block.greatest(top);
    for (int j : block.share(n)) sums[s * n + j] = exp(potentials[s * n + j] - top);
    if (threadIdx.x == 0) tops[s] = top;
  }
}
