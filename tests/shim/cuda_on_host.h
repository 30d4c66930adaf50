// Just enough of CUDA to run the kernels on a CPU: every thread is a fiber, which runs until it
// meets a barrier or a warp operation. Running them first to last, or last to first, turns a
// missing barrier into a wrong answer.
#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <math.h>
#include <memory>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__  // after the includes, which use the word as an attribute
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define __grid_constant__

struct Index { unsigned x; };
static Index threadIdx, blockIdx, blockDim;

// Saves the callee-saved registers on the current stack and resumes another. swapcontext does the
// same with a system call, twenty times slower.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
  .text
  .local switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace host {

enum Outcome { FINISHED, DEADLOCK, SHARED_OVERRUN };
constexpr size_t STACK_BYTES = 1 << 15, GUARD_BYTES = 4096;

template <class To, class From>
To bit_cast(From from) { return __builtin_bit_cast(To, from); }

static long long nanoseconds() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

struct Fiber;

// Threads that have exited do not count.
struct Barrier {
  int live = 0;
  std::vector<Fiber*> waiting;
};

struct Warp {
  Barrier barrier;
  uint64_t values[2][32];  // used in turn, so one barrier serves an exchange
};

struct Block {
  Barrier barrier;
  std::vector<Warp> warps;
  std::vector<char> shared;
  int votes = 0;
};

struct Fiber {
  void* stack;
  unsigned thread, block_index;
  Block* block;
  int turn;
  Warp& warp() { return block->warps[thread / 32]; }
};

static std::deque<Fiber*> ready;
static Fiber* current;
static void* scheduler;
static void (*kernel)(const void*);
static const void* argument;
static Barrier cluster_barrier;  // of all the blocks that run together
static bool backwards;
static long live_fibers, idle_turns;

static void suspend() { switch_stack(&current->stack, scheduler); }
static char* shared_memory() { return current->block->shared.data(); }

static void yield() {
  ready.push_back(current);
  ++idle_turns;
  suspend();
}

// The released threads run next, so that a warp gets as far ahead of the others as it can.
static void open_if_full(Barrier& barrier) {
  auto& fibers = barrier.waiting;
  if (int(fibers.size()) < barrier.live) return;
  std::sort(fibers.begin(), fibers.end());
  if (backwards) ready.insert(ready.begin(), fibers.rbegin(), fibers.rend());
  else ready.insert(ready.begin(), fibers.begin(), fibers.end());
  fibers.clear();
  idle_turns = 0;
}

static void wait(Barrier& barrier) {
  barrier.waiting.push_back(current);
  open_if_full(barrier);
  suspend();
}

static const uint64_t* exchange(uint64_t value) {
  uint64_t* values = current->warp().values[current->turn ^= 1];
  values[current->thread % 32] = value;
  wait(current->warp().barrier);
  return values;
}

static void fiber_main() {
  kernel(argument);
  --live_fibers;
  for (Barrier* barrier : {&current->warp().barrier, &current->block->barrier, &cluster_barrier}) {
    --barrier->live;
    open_if_full(*barrier);
  }
  suspend();
}

static Outcome run_blocks(unsigned first, unsigned count, size_t shared_bytes) {
  const unsigned threads = blockDim.x;
  std::vector<Block> blocks(count);
  std::vector<Fiber> fibers(count * threads);
  static std::vector<char> stacks;
  stacks.resize(std::max(stacks.size(), fibers.size() * STACK_BYTES));
  for (Block& block : blocks) {
    block.warps.resize(threads / 32);
    block.shared.assign(shared_bytes + GUARD_BYTES, char(0xff));  // NaN as a float, -1 as an integer
  }
  for (unsigned k = 0; k < fibers.size(); ++k) {
    void** top = reinterpret_cast<void**>(stacks.data() + (k + 1) * STACK_BYTES);
    top[-2] = reinterpret_cast<void*>(fiber_main);
    fibers[k] = {top - 8, k % threads, first + k / threads, &blocks[k / threads], 0};
    ++fibers[k].block->barrier.live;
    ++fibers[k].warp().barrier.live;
    backwards ? ready.push_front(&fibers[k]) : ready.push_back(&fibers[k]);
  }
  live_fibers = fibers.size();
  cluster_barrier = {int(live_fibers)};
  for (idle_turns = 0; !ready.empty() && idle_turns < 100000;) {
    current = ready.front();
    ready.pop_front();
    threadIdx.x = current->thread;
    blockIdx.x = current->block_index;
    switch_stack(&scheduler, current->stack);
  }
  ready.clear();
  for (Block& block : blocks)
    for (size_t k = shared_bytes; k < block.shared.size(); ++k)
      if (block.shared[k] != char(0xff)) return SHARED_OVERRUN;
  return live_fibers ? DEADLOCK : FINISHED;
}

}  // namespace host

// `together` blocks run at once: those of a cluster, or all in a cooperative launch.
extern "C" int launch(void (*kernel)(const void*), const void* argument, int blocks, int threads, int shared_bytes,
                      int together, bool backwards) {
  host::kernel = kernel;
  host::argument = argument;
  host::backwards = backwards;
  blockDim.x = threads;
  for (int k = 0; k < blocks; k += together)
    if (const int failure = host::run_blocks(backwards ? blocks - together - k : k, together, shared_bytes))
      return failure;
  return host::FINISHED;
}

static void __syncthreads() { host::wait(host::current->block->barrier); }

static int __syncthreads_or(int vote) {
  int& votes = host::current->block->votes;
  const int before = votes;
  __syncthreads();
  votes += vote != 0;
  __syncthreads();
  const bool any = votes != before;
  __syncthreads();
  return any;
}

static void __syncwarp() { host::wait(host::current->warp().barrier); }

static void __threadfence() {}

template <class T> T __shfl_sync(unsigned, T x, int lane) {
  uint64_t bits = 0;
  memcpy(&bits, &x, sizeof x);
  memcpy(&x, host::exchange(bits) + lane, sizeof x);
  return x;
}

template <class T> T __shfl_up_sync(unsigned all, T x, unsigned by) {
  return __shfl_sync(all, x, threadIdx.x % 32 - (threadIdx.x % 32 < by ? 0 : by));
}

template <class T> T __shfl_xor_sync(unsigned all, T x, int mask) { return __shfl_sync(all, x, threadIdx.x % 32 ^ mask); }

static unsigned __reduce_min_sync(unsigned, unsigned x) {
  const uint64_t* values = host::exchange(x);
  return *std::min_element(values, values + 32);
}

static int __reduce_min_sync(unsigned mask, int x) { return __reduce_min_sync(mask, x ^ 1u << 31) ^ 1u << 31; }

static unsigned __reduce_max_sync(unsigned mask, unsigned x) { return ~__reduce_min_sync(mask, ~x); }

static unsigned __reduce_add_sync(unsigned, unsigned x) {
  const uint64_t* values = host::exchange(x);
  unsigned sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += values[lane];
  return sum;
}

static unsigned __ballot_sync(unsigned mask, bool vote) {
  return __reduce_add_sync(mask, unsigned(vote) << threadIdx.x % 32);
}

template <class T> unsigned __match_any_sync(unsigned, T x) {
  const uint64_t* values = host::exchange(x);
  unsigned peers = 0;
  for (int lane = 0; lane < 32; ++lane) peers |= unsigned(values[lane] == uint64_t(x)) << lane;
  return peers;
}

// Other threads get a turn first, so that swaps do fail.
template <class T> T atomicCAS(T* at, T expected, T x) {
  host::idle_turns = 0;
  host::yield();
  const T old = *at;
  if (old == expected) *at = x;
  return old;
}

template <class T> T atomicAdd(T* at, T x) { const T old = *at; *at = old + x; return old; }
template <class T> T atomicMin(T* at, T x) { const T old = *at; *at = std::min(old, x); return old; }
template <class T> T atomicMax(T* at, T x) { const T old = *at; *at = std::max(old, x); return old; }

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
static unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
static uint64_t __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }
static unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned bytes = 0;
  for (int k = 0; k < 4; ++k) bytes |= ((uint64_t(high) << 32 | low) >> (selector >> 4 * k & 7) * 8 & 0xff) << 8 * k;
  return bytes;
}
static unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 0xff) * (b >> shift & 0xff);
  return sum;
}
static int __dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += int8_t(a >> shift) * int8_t(b >> shift);
  return sum;
}
static int __float2int_rn(float x) { return fabsf(x) < 0x1p31f ? int(rintf(x)) : 0; }
static int __popc(unsigned x) { return __builtin_popcount(x); }
static int __ffsll(long long x) { return __builtin_ffsll(x); }
static int __ffs(unsigned x) { return __builtin_ffs(x); }
static int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
static int __float_as_int(float x) { return host::bit_cast<int>(x); }
static float __int_as_float(int x) { return host::bit_cast<float>(x); }
static float __uint_as_float(unsigned x) { return host::bit_cast<float>(x); }
static double __longlong_as_double(long long x) { return host::bit_cast<double>(x); }
static long long __double_as_longlong(double x) { return host::bit_cast<long long>(x); }
static int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
static double __hiloint2double(unsigned high, unsigned low) {
  return host::bit_cast<double>(uint64_t(high) << 32 | low);
}
