// The stored numbers, and the three ways to combine them. VALUE is float, double, int or i64.
#include "_runtime/ptx/common.cuh"

using Value = VALUE;
constexpr bool FLOATING = Value(0.5) != 0;

template <int BYTES> struct Unsigned { using Type = u32; };
template <> struct Unsigned<8> { using Type = u64; };
using Bits = Unsigned<sizeof(Value)>::Type;

DEVICE Bits bits_of(Value x) {
  Bits bits;
  memcpy(&bits, &x, sizeof x);
  return bits;
}

DEVICE Value from_bits(Bits bits) {
  Value x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

// A host argument, which comes as the bits of a Value.
DEVICE Value from_field(i64 field) { return from_bits(Bits(field)); }

constexpr Bits SIGN = Bits(1) << (8 * sizeof(Bits) - 1);
constexpr Bits INFINITE = Bits(sizeof(Bits) == 4 ? 0x7f800000ULL : 0x7ff0000000000000ULL);
constexpr Bits QUIET_NAN = INFINITE | INFINITE >> 1;

enum Reduce { SUM, MIN, MAX };

// What a new key holds before its first update.
DEVICE Value identity(int reduce) {
  if (reduce == SUM) return 0;
  if (FLOATING) return from_bits(reduce == MIN ? INFINITE : INFINITE | SIGN);
  return from_bits(reduce == MIN ? SIGN - 1 : SIGN);
}

// Integers wrap around, as PyTorch's do.
DEVICE Value plus(Value a, Value b) { return FLOATING ? a + b : from_bits(bits_of(a) + bits_of(b)); }

// NaN wins and -0 is less than +0, so that min and max do not depend on the order.
DEVICE Value combined(int reduce, Value a, Value b) {
  if (reduce == SUM) return plus(a, b);
  if (a != a || b != b) return from_bits(QUIET_NAN);
  if (a == b) return from_bits(reduce == MIN ? bits_of(a) | bits_of(b) : bits_of(a) & bits_of(b));
  return (a < b) == (reduce == MIN) ? a : b;
}

DEVICE Bits load_current(const Value* at) { return *reinterpret_cast<const volatile Bits*>(at); }

DEVICE void combine_by_swapping(int reduce, Value* at, Value x) {
  for (Bits seen = load_current(at);;) {
    const Bits expected = seen, wanted = bits_of(combined(reduce, from_bits(seen), x));
    if (wanted == seen || (seen = atomicCAS(reinterpret_cast<Bits*>(at), expected, wanted)) == expected) return;
  }
}

// The hardware's float atomic flushes subnormals to zero. From this size up, that changes no sum.
constexpr float SAFE_ADDEND = 0x1p-100f;

template <class Number>
DEVICE void add_atomically(Number* at, Number x) {
  if constexpr (!FLOATING) atomicAdd(reinterpret_cast<Bits*>(at), bits_of(x));
  else if (sizeof x == 4 && fabsf(x) < SAFE_ADDEND) combine_by_swapping(SUM, at, x);
  else atomicAdd(at, x);
}

DEVICE void combine_atomically(int reduce, Value* at, Value x) {
  if (reduce == SUM) add_atomically(at, x);
  else combine_by_swapping(reduce, at, x);
}

// Threads that race here all write the same number.
DEVICE void raise_to(Value* at, Value floor) {
  if (from_bits(load_current(at)) < floor) *at = floor;
}
