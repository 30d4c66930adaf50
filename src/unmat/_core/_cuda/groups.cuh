// Groups of threads that reduce together: a warp, a block, and a team of blocks.
// Every thread of the group calls each method and gets the same answer. For a block or a team
// the call is also a barrier. Sums run in a fixed order, so they repeat from run to run.
#include "_runtime/ptx/common.cuh"

// fmin and fmax take twice the instructions, to treat NaN in a way that no caller needs.
DEVICE double lesser(double a, double b) { return b < a ? b : a; }
DEVICE double greater(double a, double b) { return b > a ? b : a; }

// Maps doubles to integers of the same order, since the hardware reduces only integers.
DEVICE u64 to_ordered(double x) {
  const i64 bits = __double_as_longlong(x);
  return u64(bits) ^ (u64(bits >> 63) | 1ULL << 63);
}

DEVICE double from_ordered(u64 key) { return __longlong_as_double(key ^ (u64(i64(~key) >> 63) | 1ULL << 63)); }

struct Least {
  static constexpr u64 IDENTITY = ~0ULL;
  static DEVICE u64 pair(u64 a, u64 b) { return a < b ? a : b; }
  static DEVICE u64 warp(u64 x) {
    const u32 high = __reduce_min_sync(ALL_LANES, u32(x >> 32));
    return u64(high) << 32 | __reduce_min_sync(ALL_LANES, u32(x >> 32) == high ? u32(x) : ~0u);
  }
};

// The same for keys under 2^32, in half the steps.
struct LeastWord {
  static constexpr u64 IDENTITY = ~0u;
  static DEVICE u64 warp(u64 x) { return __reduce_min_sync(ALL_LANES, u32(x)); }
};

// Two 32-bit counts side by side.
struct Tally {
  static constexpr u64 IDENTITY = 0;
  static DEVICE u64 warp(u64 x) {
    return u64(__reduce_add_sync(ALL_LANES, u32(x >> 32))) << 32 | __reduce_add_sync(ALL_LANES, u32(x));
  }
};

// The bits of a double.
struct Sum {
  static constexpr u64 IDENTITY = 0;
  static DEVICE u64 pair(u64 a, u64 b) {
    return __double_as_longlong(__longlong_as_double(a) + __longlong_as_double(b));
  }
  static DEVICE u64 warp(u64 x) {
    for (int distance = 16; distance > 0; distance /= 2) x = pair(x, __shfl_xor_sync(ALL_LANES, x, distance));
    return x;
  }
};

// One thread's share of 0..count-1, for a range-based loop.
struct Share {
  int index, step, count;
  DEVICE Share begin() const { return *this; }
  DEVICE Share end() const { return *this; }
  DEVICE bool operator!=(const Share&) const { return index < count; }
  DEVICE void operator++() { index += step; }
  DEVICE int operator*() const { return index; }
};

template <class Self>
struct Group {
  DEVICE Self& self() { return static_cast<Self&>(*this); }
  DEVICE Share share(int count) { return {self().rank(), self().size(), count}; }
  DEVICE u32 least_word(u32 key) { return self().template reduce<LeastWord>(key); }
  DEVICE double least(double x) { return from_ordered(self().template reduce<Least>(to_ordered(x))); }
  DEVICE double greatest(double x) { return -least(-x); }
  DEVICE double sum(double x) {
    return __longlong_as_double(self().template reduce<Sum>(__double_as_longlong(x)));
  }
};

DEVICE int lane() { return threadIdx.x % 32; }

struct Warp : Group<Warp> {
  DEVICE int rank() const { return lane(); }
  DEVICE int size() const { return 32; }
  template <class Op>
  DEVICE u64 reduce(u64 x) { return Op::warp(x); }
};

// A Block keeps its scratch in the first GROUP_BYTES of shared memory.
constexpr int GROUP_BYTES = 1024;

struct Block : Group<Block> {
  // Two sets used in turn: a fast warp can write one while a slow warp still reads the other.
  struct Scratch {
    u64 partial[2][32];
    u64 from_team;
  };
  static_assert(sizeof(Scratch) <= GROUP_BYTES);
  int parity = 0;

  static DEVICE Scratch& scratch() { return *reinterpret_cast<Scratch*>(shared_memory()); }
  DEVICE int rank() const { return threadIdx.x; }
  DEVICE int size() const { return blockDim.x; }
  // Through a shuffle, the compiler knows that branching on it does not split the warp.
  const int warp_number = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  DEVICE int warp() const { return warp_number; }
  DEVICE int warps() const { return blockDim.x / 32; }
  DEVICE void sync() { __syncthreads(); }

  template <class Op>
  DEVICE u64 reduce(u64 x) {
    u64* partial = scratch().partial[parity ^= 1];
    x = Op::warp(x);
    if (lane() == 0) partial[warp()] = x;
    __syncthreads();
    return Op::warp(lane() < warps() ? partial[lane()] : Op::IDENTITY);
  }

  // How many threads of lower rank pass `flag`; `total` gets how many pass it in all.
  DEVICE int count_before(bool flag, int& total) {
    u64* partial = scratch().partial[parity ^= 1];
    const u32 votes = __ballot_sync(ALL_LANES, flag);
    if (lane() == 0) partial[warp()] = __popc(votes);
    __syncthreads();
    const u32 of_warp = lane() < warps() ? partial[lane()] : 0;
    total = __reduce_add_sync(ALL_LANES, of_warp);
    return __reduce_add_sync(ALL_LANES, lane() < warp() ? of_warp : 0) + __popc(votes & ((1u << lane()) - 1));
  }
};

// Consecutive blocks that work on one problem. More than one needs a cooperative launch, and a
// zeroed mailbox of MAILBOX_WORDS words: two barrier counters, then two sets of partial results.
constexpr int MAX_TEAM = 255;
constexpr int MAILBOX_WORDS = 2 + 2 * MAX_TEAM;

struct Team : Group<Team> {
  Block block;
  int blocks, member;
  u64* mailbox;
  int parity = 0;
  u64 seen = 0, seen_other = 0;  // what this parity's counter, and the other one, last came to

  DEVICE Team(int blocks, u64* mailboxes)
      : blocks(blocks), member(blockIdx.x % blocks), mailbox(mailboxes + blockIdx.x / blocks * MAILBOX_WORDS) {}

  // Warps alternate between blocks, so that a short loop still spreads over every multiprocessor.
  DEVICE int warp() const { return block.warp() * blocks + member; }
  DEVICE int warps() const { return block.warps() * blocks; }
  DEVICE int rank() const { return warp() * 32 + lane(); }
  DEVICE int size() const { return warps() * 32; }

  DEVICE void sync() {
    __syncthreads();
    if (blocks > 1) meet(0);
  }

  struct Counts { int first, second; };

  // Both totals must stay under 2^28.
  DEVICE Counts count_both(int first, int second) {
    u64 both = block.reduce<Tally>(u64(second) << 32 | u32(first));
    if (blocks == 1) return {int(u32(both)), int(both >> 32)};
    both = meet(both >> 32 << 28 | u32(both));
    return {int(both & ((1 << 28) - 1)), int(both >> 28)};
  }

  DEVICE int count(int x) { return count_both(x, 0).first; }

  DEVICE bool any(bool flag) {
    const bool in_block = __syncthreads_or(flag);
    return blocks == 1 ? in_block : meet(in_block) > 0;
  }

  template <class Op>
  DEVICE u64 reduce(u64 x) {
    x = block.reduce<Op>(x);
    if (blocks == 1) return x;
    u64* partial = mailbox + 2 + parity * MAX_TEAM;
    if (threadIdx.x == 0) partial[member] = x;
    meet(0);
    x = Op::IDENTITY;
    for (int from : Warp().share(blocks)) x = Op::pair(x, partial[from]);
    return Op::warp(x);
  }

  // Waits for the other blocks, after a block barrier. Arrivals add up in the counter's low byte
  // and `amount` above it, so a count costs no second trip to memory.
  DEVICE u64 meet(u64 amount) {
    if (threadIdx.x == 0) {
      add_release(mailbox + parity, amount << 8 | 1);
      u64 now;
      do now = load_acquire(mailbox + parity);
      while (u8(now - seen) != blocks);
      Block::scratch().from_team = (now - seen) >> 8;
      seen = seen_other;
      seen_other = now;
    }
    parity ^= 1;
    __syncthreads();
    return Block::scratch().from_team;
  }
};
