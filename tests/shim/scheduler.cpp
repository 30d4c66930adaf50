// Every thread is a fiber, which runs until it meets a barrier or a warp operation. Running them first to last,
// or last to first, turns a missing barrier into a wrong answer. It is built once, for all the kernels.
#include <algorithm>
#include <chrono>
#include <deque>
#include <vector>

#include "cuda_on_host.h"

Index threadIdx, blockIdx, blockDim;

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

long long nanoseconds() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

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
char* shared_memory(int blocks_on) { return current->block[blocks_on].shared.data(); }

void yield() {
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

const uint64_t* exchange(uint64_t value) {
  uint64_t* values = current->warp().values[current->turn ^= 1];
  values[current->thread % 32] = value;
  wait(current->warp().barrier);
  return values;
}

void sync_warp() { wait(current->warp().barrier); }
void sync_block() { wait(current->block->barrier); }
void sync_cluster() { wait(cluster_barrier); }
int& block_votes() { return current->block->votes; }
void note_progress() { idle_turns = 0; }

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
