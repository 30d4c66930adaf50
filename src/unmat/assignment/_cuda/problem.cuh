// One problem of a batch, as the solvers see it: masks applied, no more rows than columns, and
// costs to minimise. ELEMENT is the type of the stored costs.
#include "_core/_cuda/groups.cuh"

using Element = ELEMENT;

enum Status { OPTIMAL, WITHIN_TOLERANCE, INFEASIBLE, INVALID, UNFINISHED };  // Users never see the last.

// 1 / x for plus or minus a power of two, without a division.
DEVICE double inverse_of_power(double x) { return __hiloint2double(0x7fe00000u - __double2hiint(x), 0); }

struct Args {
  const Element* cost;
  i64 batch_stride;
  i64 row_stride;
  i64 col_stride;
  const u8* row_mask;  // contiguous, or null
  const u8* col_mask;
  i64* result;
  i64 batch;
  i64 rows;
  i64 cols;
  double factor;     // turns a stored cost into a cost to minimise
  double limit;      // this and the next two are in those units
  double tolerance;
  double magnitude;  // the largest integer cost that can be solved exactly; inf for floats
  i64 shared_bytes;
};

// The rows or the columns that take part, and where their results go.
struct Side {
  const int* ids;  // null without a mask
  int count;
  i64 stride;
  i64* partner;
  double* dual;

  DEVICE int id(int index) const { return ids ? ids[index] : index; }
};

// Lists the positions where `mask` is set. Every thread of one block calls it.
DEVICE int list_unmasked(Block& block, const u8* mask, int size, int* ids) {
  int count = 0;
  for (int start = 0; start < size; start += block.size()) {
    const int position = start + block.rank();
    const bool kept = position < size && mask[position];
    int added;
    const int before = block.count_before(kept, added);
    if (kept) ids[count + before] = position;
    count += added;
  }
  block.sync();
  return count;
}

DEVICE int list_unmasked(Team& team, const u8* mask, int size, int* ids) {
  const int count = team.member == 0 ? list_unmasked(team.block, mask, size, ids) : 0;
  return team.count(threadIdx.x == 0 ? count : 0);
}

struct Problem {
  const Args& args;
  i64 index;
  Side rows, cols;

  // `ids` has room for task.rows + task.cols integers.
  template <class Threads>
  DEVICE Problem(Threads& threads, const Args& args, i64 index, int* ids) : args(args), index(index) {
    i64* partners = args.result;
    double* duals = reinterpret_cast<double*>(partners + args.batch * (args.rows + args.cols));
    const i64 first_row = index * args.rows, first_col = args.batch * args.rows + index * args.cols;
    Side down{nullptr, int(args.rows), args.row_stride, partners + first_row, duals + first_row};
    Side across{nullptr, int(args.cols), args.col_stride, partners + first_col, duals + first_col};
    if (args.row_mask) {
      down.ids = ids;
      down.count = list_unmasked(threads, args.row_mask + index * args.rows, args.rows, ids);
    }
    if (args.col_mask) {
      across.ids = ids + args.rows;
      across.count = list_unmasked(threads, args.col_mask + index * args.cols, args.cols, ids + args.rows);
    }
    // A square problem is turned so that its rows are the direction that reads faster.
    const bool turned = down.count != across.count ? down.count > across.count : down.stride < across.stride;
    rows = turned ? across : down;
    cols = turned ? down : across;
  }

  DEVICE const Element* matrix() const { return args.cost + index * args.batch_stride; }
  DEVICE const Element* row(int i) const { return matrix() + rows.id(i) * rows.stride; }
  DEVICE Element stored(const Element* row, int j) const { return row[cols.id(j) * cols.stride]; }

  // A pair that costs the limit is as good as no pair, so clipping there and dropping such pairs
  // from a full matching solves the problem with a limit.
  DEVICE double cost(Element x) const {
    const double scaled = widened(x) * args.factor;
    return lesser(args.limit, scaled);
  }

  // As cost(), but -inf for an entry that makes the problem invalid.
  DEVICE double checked_cost(Element x) const {
    const double scaled = widened(x) * args.factor;
    const bool valid = scaled > -INF && (!IS_INTEGER || fabs(scaled) <= args.magnitude);
    return valid ? cost(x) : -INF;
  }

  DEVICE double unscaled(double x) const { return x * inverse_of_power(args.factor); }

  // Marks everything unmatched. A barrier must follow before any report_ call.
  template <class Threads>
  DEVICE void clear_result(Threads& threads) const {
    i64* partners = args.result;
    i64* duals = partners + args.batch * (args.rows + args.cols);
#pragma unroll 1
    for (int k : threads.share(args.rows + args.cols)) {
      const i64 at = k < args.rows ? index * args.rows + k : (args.batch - 1) * args.rows + index * args.cols + k;
      partners[at] = -1;
      duals[at] = 0;
    }
  }

  // `least` is the row's least cost plus price. Returns what the pair adds to the total.
  DEVICE double report_row(int i, int j, double cost, double least) const {
    rows.dual[rows.id(i)] = unscaled(args.limit < INF ? least - args.limit : least) + 0.0;
    if (cost >= args.limit) return 0;
    rows.partner[rows.id(i)] = cols.id(j);
    cols.partner[cols.id(j)] = rows.id(i);
    return cost;
  }

  DEVICE void report_price(int j, double price) const { cols.dual[cols.id(j)] = 0.0 - unscaled(price); }

  DEVICE void report_summary(Status status, double total = 0, double gap = INF) const {
    i64* summary = args.result + 2 * args.batch * (args.rows + args.cols) + index;
    summary[0] = __double_as_longlong(unscaled(total) + 0.0);
    summary[args.batch] = __double_as_longlong(fabs(unscaled(gap)));
    summary[2 * args.batch] = status;
  }
};
