// Inline PTX is only in this folder. Each use has a host twin, so the tests can run kernels on a CPU.
// Kernels take all their shared memory from shared_memory(), for the same reason.

using u8 = unsigned char;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };

#define DEVICE __device__ __forceinline__
#define INF __longlong_as_double(0x7ff0000000000000LL)

constexpr u32 ALL_LANES = 0xffffffffu;

#ifdef __CUDACC__

DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char bytes[];
  return bytes;
}

DEVICE float to_float(Half x) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x.bits));
  return value;
}

DEVICE Half to_half(float x) {
  Half half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(x));
  return half;
}

#if __CUDA_ARCH__ >= 800

// Rounds two numbers to the type of the first argument, and returns their bits.
DEVICE u32 rounded_pair(Half, float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 rounded_pair(BFloat16, float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

#else

// Turing has no instructions for these. The mask is always of the whole warp.
#define DEFINE_REDUCTION(name, Number, combined)                           \
  DEVICE Number name(u32, Number x) {                                      \
    _Pragma("unroll") for (int apart = 16; apart; apart /= 2) {            \
      const Number other = __shfl_xor_sync(ALL_LANES, x, apart);           \
      x = combined;                                                        \
    }                                                                      \
    return x;                                                              \
  }
#define DEFINE_REDUCTIONS(Number)                              \
  DEFINE_REDUCTION(__reduce_add_sync, Number, x + other)       \
  DEFINE_REDUCTION(__reduce_min_sync, Number, min(x, other))   \
  DEFINE_REDUCTION(__reduce_max_sync, Number, max(x, other))

DEFINE_REDUCTIONS(int)
DEFINE_REDUCTIONS(u32)

#endif

// a & b | c in one instruction, where the compiler would take two for two constants.
DEVICE u32 and_or(u32 a, u32 b, u32 c) {
  u32 bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(bits) : "r"(a), "r"(b), "r"(c));
  return bits;
}

// Publishes the writes that are ordered before it to whoever sees the sum with load_acquire.
DEVICE void add_release(u64* counter, u64 amount) {
  asm volatile("red.release.gpu.global.add.u64 [%0], %1;" ::"l"(counter), "l"(amount) : "memory");
}

DEVICE u64 load_acquire(const u64* counter) {
  u64 value;
  asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(counter) : "memory");
  return value;
}

// One instruction, to 2 ulp. A result below 2^-126 is 0.
DEVICE float power_of_two(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

DEVICE float square_root(float x) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float reciprocal(float x) {
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
  return inverse;
}

// The compiler forgets what it has computed from x.
DEVICE void keep_in_register(float& x) { asm volatile("" : "+f"(x)); }
DEVICE void keep_in_register(int& x) { asm volatile("" : "+r"(x)); }
DEVICE void keep_in_register(const u8*& x) { asm volatile("" : "+l"(x)); }

// For an address that was read from memory. Not knowing its space, the compiler would make atomics wait.
template <class T>
DEVICE T* in_global_memory(T* address) {
  __builtin_assume(__isGlobal(address));
  return address;
}

// One clock for the whole GPU.
DEVICE i64 nanoseconds() {
  i64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

#else

DEVICE char* shared_memory() { return host::shared_memory(); }
DEVICE float to_float(Half x) { return host::bit_cast<_Float16>(x.bits); }
DEVICE Half to_half(float x) { return host::bit_cast<Half>(_Float16(x)); }
DEVICE u32 and_or(u32 a, u32 b, u32 c) { return a & b | c; }
DEVICE void add_release(u64* counter, u64 amount) { *counter += amount; }
DEVICE float power_of_two(float x) { return x < -126 ? 0 : exp2(x); }
DEVICE float square_root(float x) { return sqrtf(x); }
DEVICE float reciprocal(float x) { return 1 / x; }
DEVICE void keep_in_register(float&) {}
DEVICE void keep_in_register(int&) {}
DEVICE void keep_in_register(const u8*&) {}
DEVICE i64 nanoseconds() { return host::nanoseconds(); }

template <class T>
DEVICE T* in_global_memory(T* address) { return address; }

DEVICE u64 load_acquire(const u64* counter) {
  host::yield();  // The caller spins, so the other blocks must get their turn.
  return *counter;
}

#endif

#if !defined(__CUDACC__) || __CUDA_ARCH__ < 800

DEVICE u32 rounded_pair(Half, float low, float high) { return u32(to_half(high).bits) << 16 | to_half(low).bits; }

DEVICE u32 rounded_pair(BFloat16, float low, float high) {
  const auto rounded = [](u32 x) { return x << 1 > 0xff000000 ? 0x7fff : x + 0x7fff + (x >> 16 & 1) >> 16; };
  return rounded(__float_as_int(high)) << 16 | rounded(__float_as_int(low));
}

#endif

DEVICE double power_of_two(double x) { return exp2(x); }
DEVICE double reciprocal(double x) { return 1 / x; }

// The narrower of float and double that holds the number, as far as either does.
DEVICE float widened(Half x) { return to_float(x); }
DEVICE float widened(BFloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
DEVICE float widened(float x) { return x; }
template <class Number>
DEVICE double widened(Number x) { return double(x); }
