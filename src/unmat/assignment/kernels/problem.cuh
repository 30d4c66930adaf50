// One problem of a batch, as the solvers see it: masks applied, no more rows than columns, and
// costs to minimise. ELEMENT is the type of the stored costs.
#include "_core/kernels/groups.cuh"

using Element = ELEMENT;

enum Status { OPTIMAL, WITHIN_TOLERANCE, INFEASIBLE, INVALID };

// 1 / x for plus or minus a power of two, without a division.
DEVICE double inverse_of_power(double x) { return __hiloint2double(0x7fe00000u - __double2hiint(x), 0); }

struct Task {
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
  const Task& task;
  i64 index;
  Side rows, cols;

  // `ids` has room for task.rows + task.cols integers.
  template <class Threads>
  DEVICE Problem(Threads& threads, const Task& task, i64 index, int* ids) : task(task), index(index) {
    i64* partners = task.result;
    double* duals = reinterpret_cast<double*>(partners + task.batch * (task.rows + task.cols));
    const i64 first_row = index * task.rows, first_col = task.batch * task.rows + index * task.cols;
    Side down{nullptr, int(task.rows), task.row_stride, partners + first_row, duals + first_row};
    Side across{nullptr, int(task.cols), task.col_stride, partners + first_col, duals + first_col};
    if (task.row_mask) {
      down.ids = ids;
      down.count = list_unmasked(threads, task.row_mask + index * task.rows, task.rows, ids);
    }
    if (task.col_mask) {
      across.ids = ids + task.rows;
      across.count = list_unmasked(threads, task.col_mask + index * task.cols, task.cols, ids + task.rows);
    }
    // A square problem is turned so that its rows are the direction that reads faster.
    const bool turned = down.count != across.count ? down.count > across.count : down.stride < across.stride;
    rows = turned ? across : down;
    cols = turned ? down : across;
  }

  DEVICE const Element* matrix() const { return task.cost + index * task.batch_stride; }
  DEVICE const Element* row(int i) const { return matrix() + rows.id(i) * rows.stride; }
  DEVICE Element stored(const Element* row, int j) const { return row[cols.id(j) * cols.stride]; }

  // A pair that costs the limit is as good as no pair, so clipping there and dropping such pairs
  // from a full matching solves the problem with a limit.
  DEVICE double cost(Element x) const {
    const double scaled = widened(x) * task.factor;
    return lesser(task.limit, scaled);
  }

  // As cost(), but -inf for an entry that makes the problem invalid.
  DEVICE double checked_cost(Element x) const {
    const double scaled = widened(x) * task.factor;
    const bool valid = scaled > -INF && (!IS_INTEGER || fabs(scaled) <= task.magnitude);
    return valid ? cost(x) : -INF;
  }

  DEVICE double unscaled(double x) const { return x * inverse_of_power(task.factor); }

  // Marks everything unmatched. A barrier must follow before any report_ call.
  template <class Threads>
  DEVICE void clear_result(Threads& threads) const {
    i64* partners = task.result;
    i64* duals = partners + task.batch * (task.rows + task.cols);
#pragma unroll 1
    for (int k : threads.share(task.rows + task.cols)) {
      const i64 at = k < task.rows ? index * task.rows + k : (task.batch - 1) * task.rows + index * task.cols + k;
      partners[at] = -1;
      duals[at] = 0;
    }
  }

  // `least` is the row's least cost plus price. Returns what the pair adds to the total.
  DEVICE double report_row(int i, int j, double cost, double least) const {
    rows.dual[rows.id(i)] = unscaled(task.limit < INF ? least - task.limit : least) + 0.0;
    if (cost >= task.limit) return 0;
    rows.partner[rows.id(i)] = cols.id(j);
    cols.partner[cols.id(j)] = rows.id(i);
    return cost;
  }

  DEVICE void report_price(int j, double price) const { cols.dual[cols.id(j)] = 0.0 - unscaled(price); }

  DEVICE void report_summary(Status status, double total = 0, double gap = INF) const {
    i64* summary = task.result + 2 * task.batch * (task.rows + task.cols) + index;
    summary[0] = __double_as_longlong(unscaled(total) + 0.0);
    summary[task.batch] = __double_as_longlong(fabs(unscaled(gap)));
    summary[2 * task.batch] = status;
  }
};
