// Lays points out for the Tensor Cores, in the form that _points.py describes.
// One team of blocks takes a problem, a warp to a point. It works in doubles, so only the planes round.
#include "_core/_cuda/groups.cuh"
#include "transport/_cuda/operands.cuh"

using Coordinate = COORDINATE;

enum Metric { DOT, SQEUCLIDEAN, EUCLIDEAN, COSINE };
// One float16 plane, two, doubles, or floats that are not centred, as [padded_depth, lines], to take differences of.
// EUCLIDEAN doubles get two more coordinates, which make a product the squared distance.
enum Format { HALF, SPLIT, DOUBLE, DIRECT };

struct PackArgs {
  const Coordinate* q;  // contiguous
  const Coordinate* k;
  const double* a;  // null for uniform weights
  const double* b;
  void* planes;  // [B, padded_rows + padded_cols, planes, padded_depth], unless `in_tiles`
  double* offsets;  // [B, N + M]
  double* scales;  // [B, 3]: a product's factor, and a cost's typical error from one plane and from all
  double* workspace;  // [B, team + 1, depth] Ranges
  u64* mailboxes;
  i64 rows;
  i64 cols;
  i64 depth;
  i64 padded_rows;
  i64 padded_cols;
  i64 padded_depth;
  i64 team;
  i64 metric;
  i64 format;
  i64 in_tiles;
  double factor;
};

// Of one coordinate, over some of the points.
struct Range {
  double sum = 0, least = INF, most = -INF;
  DEVICE void add(const Range& other) {
    sum += other.sum, least = lesser(least, other.least), most = greater(most, other.most);
  }
};

struct Layout {
  const PackArgs& args;
  Team team{int(args.team), args.mailboxes};
  const i64 problem = blockIdx.x / u32(args.team);
  const int lines = args.rows + args.cols, depth = args.depth;
  Range* const of_blocks = reinterpret_cast<Range*>(args.workspace) + problem * (args.team + 1) * depth;
  double* const centre = reinterpret_cast<double*>(of_blocks + args.team * depth);
  const bool is_distance = args.metric == SQEUCLIDEAN || args.metric == EUCLIDEAN;

  DEVICE double weight(int line) const {
    if (!args.a) return 1;
    return line < args.rows ? args.a[problem * args.rows + line] : args.b[problem * args.cols + line - args.rows];
  }

  DEVICE const Coordinate* point(int line) const {
    if (line < args.rows) return args.q + (problem * args.rows + line) * depth;
    return args.k + (problem * args.cols + line - args.rows) * depth;
  }

  DEVICE void find_block_ranges() {
    Range* of_warps = reinterpret_cast<Range*>(shared_memory() + GROUP_BYTES);
    for (int first = 0; first < depth; first += 32) {
      const int along = first + lane();
      Range range;
#pragma unroll 4
      for (int line = team.warp(); line < lines; line += team.warps()) {
        const double x = along < depth ? widened(point(line)[along]) : 0;
        if (weight(line) != 0) range.add({x, x, x});
      }
      of_warps[threadIdx.x] = range;
      __syncthreads();
      if (threadIdx.x < 32 && along < depth) {
        for (int other = 32 + lane(); other < blockDim.x; other += 32) range.add(of_warps[other]);
        of_blocks[i64(team.member) * depth + along] = range;
      }
      __syncthreads();
    }
  }

  // One plane must hold a centred coordinate exactly. The difference of two numbers within a factor of
  // two needs no more digits than they have, and a coordinate that ranges wider gains little from centring.
  DEVICE double centre_of(const Range& range, int count) const {
    const double mean = is_distance && count ? range.sum / count : 0;
    if (args.format != HALF) return mean;
    const double short_mean = __longlong_as_double(__double_as_longlong(mean) >> 45 << 45);
    const double half = short_mean / 2, twice = short_mean * 2;
    return range.least >= lesser(half, twice) && range.most <= greater(half, twice) ? short_mean : 0;
  }

  // Sets the centre, and returns the largest entry of a centred point.
  DEVICE double find_centre() {
    find_block_ranges();
    int count = 0;
    for (int line : team.share(lines)) count += weight(line) != 0;
    count = team.count(count);
    double largest = 0;
    for (int along = team.warp(); along < depth; along += team.warps()) {
      Range range;
      for (int member : Warp().share(team.blocks)) range.add(of_blocks[i64(member) * depth + along]);
      range = {Warp().sum(range.sum), Warp().least(range.least), Warp().greatest(range.most)};
      const double middle = centre_of(range, count);
      if (lane() == 0) centre[along] = middle;
      largest = greater(largest, greater(range.most - middle, middle - range.least));
    }
    return team.greatest(largest);
  }

  // Dividing by the largest entry first keeps the squares of huge or tiny vectors in range.
  DEVICE double length(const Coordinate* x) const {
    double largest = 0, squares = 0;
    for (int along : Warp().share(depth)) largest = greater(largest, fabs(double(widened(x[along]))));
    largest = Warp().greatest(largest);
    if (largest == 0) return 1;
    for (int along : Warp().share(depth)) squares += widened(x[along]) / largest * (widened(x[along]) / largest);
    return largest * sqrt(Warp().sum(squares));
  }

  // Returns the value that the planes hold.
  DEVICE double store(i64 padded_line, int along, double value) const {
    const int depth = args.padded_depth, planes = args.format == SPLIT ? 2 : 1;
    if (args.format == DOUBLE) return static_cast<double*>(args.planes)[padded_line * depth + along] = value;
    if (args.format == DIRECT) {
      const i64 padded = args.padded_rows + args.padded_cols, at = (problem * (depth - 1) + along) * padded + padded_line;
      const double middle = along < this->depth ? centre[along] : 0;
      return (static_cast<float*>(args.planes)[at] = value + middle) - middle;
    }
    double held = 0;
    for (int plane = 0; plane < planes; ++plane) {
      const i64 at = args.in_tiles ? place_in_tiles(padded_line, plane, along, planes, depth)
                                   : (padded_line * planes + plane) * depth + along;
      held += widened(static_cast<Half*>(args.planes)[at] = to_half(value - held));
    }
    return held;
  }

  // A row becomes (-2 x, |x|^2, 1), and a column (y, 1, |y|^2).
  DEVICE void complete_square(i64 padded_line, bool is_row, double squares) const {
    double* point = static_cast<double*>(args.planes) + padded_line * args.padded_depth;
    for (int along : Warp().share(depth + 2))
      point[along] = along < depth ? point[along] * (is_row ? -2 : 1) : (along == depth) == is_row ? squares : 1;
  }

  DEVICE void write(double unit) {
    const int padded = args.padded_rows + args.padded_cols;
    const double inverse_unit = 1 / unit;
    double size = 0, lost = 0, mass = 0;
    for (int place = team.warp(); place < padded; place += team.warps()) {
      const int column = place - args.padded_rows, line = column < 0 ? place : args.rows + column;
      const bool present = column < 0 ? place < args.rows : column < args.cols;
      const double share = present ? weight(line) : 0;
      const double divisor = share != 0 && args.metric == COSINE ? length(point(line)) : 1;
      double squares = 0, errors = 0;
      for (int along : Warp().share(args.padded_depth)) {
        double value = share != 0 && along < depth ? widened(point(line)[along]) : 0;
        if (share != 0 && along < depth) value = args.metric == COSINE ? value / divisor : value - centre[along];
        const double held = store(problem * padded + place, along, value *= inverse_unit);
        squares += held * held, errors += (value - held) * (value - held);
      }
      lost += share * errors;
      squares = Warp().sum(squares) * unit * unit;
      if (args.metric == EUCLIDEAN && args.format == DOUBLE && share != 0)
        complete_square(problem * padded + place, column < 0, squares);
      if (!present || lane() > 0) continue;
      const double offset = args.metric == SQEUCLIDEAN && args.format != DIRECT ? squares : args.metric == COSINE;
      args.offsets[problem * lines + line] = offset * -args.factor / 2 + 0 * squares;  // NaN unless finite
      size += share * squares, mass += share;
    }
    size = team.sum(size);
    lost = team.sum(lost) * unit * unit;
    mass = team.sum(mass);
    if (team.rank() > 0) return;
    const double per_mass = mass == 0 ? 0 : fabs(args.factor) / mass;
    // Beside one far point, the near ones can be too small for the planes to hold.
    const double of_underflow = sqrt(size + lost) * sqrt(lost) * per_mass;
    // In doubles, only a distance is any worse than the float64 cost of the given points.
    const double rounding = args.format == DIRECT ? 0x1p-24 : args.format != DOUBLE ? 0x1p-22 : is_distance ? 0x1p-51 : 0;
    double* scales = args.scales + 3 * problem;
    scales[0] = args.format == DIRECT || args.metric == EUCLIDEAN ? args.factor / -2 : args.factor * unit * unit;
    scales[2] = greater(size * per_mass * rounding, of_underflow);
    if (args.metric == EUCLIDEAN)  // Near 0, a root has half of the digits of a product.
      scales[2] = sqrt(size * per_mass * (args.format == DIRECT ? 0x1p-46 : rounding)) + sqrt(lost * per_mass);
    // The roundings of the terms mostly cancel.
    scales[1] = greater(size * per_mass * 0x1p-12 / sqrt(double(max(depth, 1))), scales[2]);
  }
};

extern "C" __global__ void __launch_bounds__(1024) pack_points(const __grid_constant__ PackArgs args) {
  Layout layout{args};
  const double largest = args.metric == COSINE ? 1 : greater(layout.find_centre(), 0x1p-300);
  // With the largest entry near 2^14, even the low planes of small ones stay clear of underflow.
  const double power = __longlong_as_double(__double_as_longlong(largest) >> 52 << 52);
  layout.write(args.format >= DOUBLE ? 1 : power * 0x1p-13);
}
