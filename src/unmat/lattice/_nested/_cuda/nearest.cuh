// The nearest point of a lattice, as in _geometry.py, which says how ties are broken.
#include "_core/_cuda/rows.cuh"

using Point = Run<double, DIMENSION>;

DEVICE double nearest_integer(double x, double q) {
  const double below = floor(x / q);
  return below + (x - q * below > q / 2);
}

// Among the points of an even sum, all moved by `shift`.
DEVICE Point nearest_in_coset(const Point& x, double q, double shift) {
  Point point;
  double sum = 0, worst = -1, step = 0;
  int moved = 0;
#pragma unroll
  for (int k = 0; k < DIMENSION; ++k) {
    const double aim = x.at[k] - q * shift;
    sum += point.at[k] = nearest_integer(aim, q);
    const double error = aim - q * point.at[k];
    if (fabs(error) > worst || (fabs(error) == worst && step > 0))
      worst = fabs(error), moved = k, step = error <= 0 ? -1 : 1;
  }
  if (sum == 2 * floor(sum / 2)) step = 0;
#pragma unroll
  for (int k = 0; k < DIMENSION; ++k) point.at[k] += shift + (k == moved ? step : 0);
  return point;
}

// Q(x / q).
DEVICE Point nearest(const Point& x, double q) {
  if (DIMENSION == 1) return {nearest_integer(x.at[0], q)};
  Point whole = nearest_in_coset(x, q, 0);
  if (DIMENSION == 4) return whole;
  const Point half = nearest_in_coset(x, q, 0.5);
  double lead = 0;
#pragma unroll
  for (int k = 0; k < DIMENSION; ++k) {
    const double to_half = x.at[k] - q * half.at[k], to_whole = x.at[k] - q * whole.at[k];
    lead += (to_half - to_whole) * (to_half + to_whole);
  }
  const bool is_whole = lead > 0 || (lead == 0 && whole.at[0] < half.at[0]);
#pragma unroll
  for (int k = 0; k < DIMENSION; ++k) whole.at[k] = is_whole ? whole.at[k] : half.at[k];
  return whole;
}

template <class Number>
DEVICE Point point_of(const Run<Number, DIMENSION> stored) {
  Point x;
#pragma unroll
  for (int k = 0; k < DIMENSION; ++k) x.at[k] = widened(stored.at[k]);
  return x;
}

// NaN counts as infinite.
DEVICE double largest_of(const Point& x) {
  double largest = 0;
#pragma unroll
  for (double value : x.at) largest = value == value ? fmax(largest, fabs(value)) : INF;
  return largest;
}
