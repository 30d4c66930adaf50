// Just enough of CUDA to run the kernels on a CPU, on the fibers of scheduler.cpp.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__  // after the includes, which use the word as an attribute
#define __launch_bounds__(...)
#define __maxnreg__(...)
#define __cluster_dims__(...)
#define __grid_constant__

struct Index { unsigned x; };
extern Index threadIdx, blockIdx, blockDim;

namespace host {

template <class To, class From>
To bit_cast(From from) { return __builtin_bit_cast(To, from); }

long long nanoseconds();
char* shared_memory(int blocks_on = 0);  // of this block, or of another in its cluster
const uint64_t* exchange(uint64_t value);  // Returns the values of the warp's lanes.
void yield(), sync_warp(), sync_block(), sync_cluster();
int& block_votes();
void note_progress();  // Fibers that only yield for long are taken to be deadlocked.

}  // namespace host

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }

static void __syncthreads() { host::sync_block(); }

static int __syncthreads_or(int vote) {
  int& votes = host::block_votes();
  const int before = votes;
  __syncthreads();
  votes += vote != 0;
  __syncthreads();
  const bool any = votes != before;
  __syncthreads();
  return any;
}

static void __syncwarp() { host::sync_warp(); }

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
  for (int lane = 0; lane < 32; ++lane) x = min(x, unsigned(values[lane]));
  return x;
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
  host::note_progress();
  host::yield();
  const T old = *at;
  if (old == expected) *at = x;
  return old;
}

template <class T> T atomicAdd(T* at, T x) { const T old = *at; *at = old + x; return old; }
static unsigned atomicInc(unsigned* at, unsigned last) { const unsigned old = *at; *at = old < last ? old + 1 : 0; return old; }
template <class T> T atomicMin(T* at, T x) { const T old = *at; *at = min(old, x); return old; }
template <class T> T atomicMax(T* at, T x) { const T old = *at; *at = max(old, x); return old; }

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
static float __double2float_rd(double x) { return float(x) > x ? nextafterf(x, -INFINITY) : float(x); }
static int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
static double __hiloint2double(unsigned high, unsigned low) {
  return host::bit_cast<double>(uint64_t(high) << 32 | low);
}
