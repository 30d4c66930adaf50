// Every thread is a fiber, which runs until it meets a barrier or a warp operation. Running them first to last,
// or last to first, turns a missing barrier into a wrong answer. It is built once, for all the kernels.
#include <chrono>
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

enum Outcome { FINISHED, DEADLOCK, SHARED_OVERRUN, TOO_MANY_THREADS };
// Stacks that lay a power of two apart would all share a few lines of the cache.
constexpr size_t STACK_BYTES = (1 << 15) + 3 * 64, GUARD_BYTES = 4096, MOST_FIBERS = 8 * 1024;

long long nanoseconds() { return std::chrono::steady_clock::now().time_since_epoch().count(); }

struct Fiber;

// Threads that have exited do not count.
struct Barrier {
  Fiber* first;
  int size, live, waiting = 0;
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
  Barrier* waits_at;
  Warp& warp() { return block->warps[thread / 32]; }
};

// A double-ended queue. Its 16-bit positions wrap around by themselves.
static struct {
  Fiber* fibers[1 << 16];
  uint16_t front, back;
} ready;

static Fiber* current;
static void* scheduler;
static void (*kernel)(const void*);
static const void* argument;
static Barrier cluster_barrier;  // of all the blocks that run together
static bool backwards;
static long live_fibers, idle_turns;

static void run_next(void** save) {
  if (ready.front == ready.back || idle_turns >= 100000) return switch_stack(save, scheduler);
  current = ready.fibers[ready.front++];
  threadIdx.x = current->thread;
  blockIdx.x = current->block_index;
  if (save != &current->stack) switch_stack(save, current->stack);
}

static void suspend() { run_next(&current->stack); }
char* shared_memory(int blocks_on) { return current->block[blocks_on].shared.data(); }

void yield() {
  ready.fibers[ready.back++] = current;
  ++idle_turns;
  suspend();
}

// The released threads run next, so that a warp gets as far ahead of the others as it can.
static void open_if_full(Barrier& barrier) {
  if (barrier.waiting < barrier.live) return;
  for (int k = 0; k < barrier.size; ++k) {
    Fiber& fiber = barrier.first[backwards ? k : barrier.size - 1 - k];
    if (fiber.waits_at == &barrier) fiber.waits_at = nullptr, ready.fibers[--ready.front] = &fiber;
  }
  barrier.waiting = idle_turns = 0;
}

static void wait(Barrier& barrier) {
  current->waits_at = &barrier, ++barrier.waiting;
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
  static char* stacks = new char[MOST_FIBERS * STACK_BYTES];  // Only the pages in use take memory.
  if (fibers.size() > MOST_FIBERS) return TOO_MANY_THREADS;
  for (Block& block : blocks) {
    block.warps.resize(threads / 32);
    block.shared.assign(shared_bytes + GUARD_BYTES, char(0xff));  // NaN as a float, -1 as an integer
  }
  for (unsigned k = 0; k < fibers.size(); ++k) {
    void** top = reinterpret_cast<void**>(stacks + (k + 1) * STACK_BYTES);
    top[-2] = reinterpret_cast<void*>(fiber_main);
    Fiber& fiber = fibers[k] = {top - 8, k % threads, first + k / threads, &blocks[k / threads]};
    if (fiber.thread == 0) fiber.block->barrier = {&fiber, int(threads), int(threads)};
    if (fiber.thread % 32 == 0) fiber.warp().barrier = {&fiber, 32, 32};
    ready.fibers[backwards ? --ready.front : ready.back++] = &fiber;
  }
  live_fibers = fibers.size(), idle_turns = 0;
  cluster_barrier = {fibers.data(), int(live_fibers), int(live_fibers)};
  run_next(&scheduler);
  ready.front = ready.back;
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
