// Vectors of floats in global memory, read and written 16 bytes at a time wherever their place allows.
#include "_runtime/ptx/common.cuh"

DEVICE void round_to(double& target, double x) { target = x; }
DEVICE void round_to(float& target, float x) { target = x; }

template <class Narrow>
DEVICE void round_to(Narrow& target, float x) { target.bits = rounded_pair(Narrow{}, x, x); }

template <class Number>
using RealOf = decltype(widened(Number{}));

template <class Number, int COUNT>
struct alignas(COUNT * sizeof(Number) < 16 ? COUNT * sizeof(Number) : 16) Run { Number at[COUNT]; };

// Eight neighbours as they were read. Two 16-bit numbers share a register until they are used.
template <class Number, bool NARROW = sizeof(Number) == 2>
struct Eight : Run<Number, 8> {
  DEVICE Number operator[](int k) const { return this->at[k]; }
  DEVICE void set(int k, Number x) { this->at[k] = x; }
};

template <class Number>
struct Eight<Number, true> : Run<u32, 4> {
  DEVICE float operator[](int k) const { return widened(Number{static_cast<unsigned short>(at[k / 2] >> k % 2 * 16)}); }
  DEVICE void set(int k, Number x) { at[k / 2] |= u32(x.bits) << k % 2 * 16; }
};

// Outside its length, a read gives zeros and a write is dropped.
template <class Number>
struct Row {
  Number* start;
  i64 length;

  // Whether these places are inside and aligned, which a read or write of them is then told.
  DEVICE bool is_plain(i64 first, int count) const {
    return first >= 0 && first + count <= length && reinterpret_cast<u64>(start + first) % 16 == 0;
  }

  // Bit k is set if place first + k is inside.
  DEVICE u32 inside(i64 first) const {
    const auto below = [](i64 count) { return (1u << int(min(max(count, i64(0)), i64(8)))) - 1; };
    return below(length - first) & ~below(-first);
  }

  DEVICE Eight<Number> read(i64 first, bool plain) const {
    if (plain) return *reinterpret_cast<const Eight<Number>*>(start + first);
    Eight<Number> eight = {};
    const u32 wanted = inside(first);
#pragma unroll
    for (int k = 0; k < 8; ++k) eight.set(k, wanted >> k & 1 ? start[first + k] : Number{});
    return eight;
  }

  template <int COUNT>
  DEVICE void write(i64 first, const RealOf<Number>* values, bool plain) const {
    if (!plain) {
      const u32 wanted = inside(first);
#pragma unroll
      for (int k = 0; k < COUNT; ++k)
        if (wanted >> k & 1) round_to(start[first + k], values[k]);
    } else if constexpr (sizeof(Number) == 2 && COUNT > 1) {
      Run<u32, COUNT / 2> pairs;
#pragma unroll
      for (int k = 0; k < COUNT / 2; ++k) pairs.at[k] = rounded_pair(Number{}, values[2 * k], values[2 * k + 1]);
      *reinterpret_cast<decltype(pairs)*>(start + first) = pairs;
    } else {
      Run<Number, COUNT> run;
#pragma unroll
      for (int k = 0; k < COUNT; ++k) round_to(run.at[k], values[k]);
      *reinterpret_cast<decltype(run)*>(start + first) = run;
    }
  }
};
