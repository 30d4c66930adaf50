// The Hadamard transform of 1,024 numbers by one warp. A lane holds 32 and does five levels among them; the warp
// then trades them through shared memory for the other five. A lane's numbers lie in one of two ways:
//   as runs, number k is at 256 (k / 8) + 8 lane + k % 8, which suits global memory;
//   as a comb, number k is at 256 (lane / 8) + 8 k + lane % 8.
#include "_core/_cuda/groups.cuh"
#include "_core/_cuda/rows.cuh"

constexpr int BLOCK = 1024, PADDED_BLOCK = 1184;

// With these gaps, neither way has two lanes in one bank.
DEVICE constexpr int padded(u32 place) { return place + place / 32 * 4 + place / 256 * 8; }

DEVICE int comb_start() { return lane() / 8 * 256 + lane() % 8; }

template <class Real>
struct Butterflies {
  Real at[32];

  // Combines the numbers whose indices differ in this bit.
  DEVICE void level(int bit) {
#pragma unroll
    for (int k = 0; k < 32; ++k)
      if (!(k >> bit & 1)) {
        const Real low = at[k], high = at[k | 1 << bit];
        at[k] = low + high, at[k | 1 << bit] = low - high;
      }
  }

  DEVICE void all_levels() {
#pragma unroll
    for (int bit = 0; bit < 5; ++bit) level(bit);
  }

  // Moves COUNT of them, from `first`, to or from neighbouring places.
  template <int COUNT>
  DEVICE void write(Real* place, int first) const {
    Run<Real, COUNT> run;
#pragma unroll
    for (int k = 0; k < COUNT; ++k) run.at[k] = at[first + k];
    *reinterpret_cast<Run<Real, COUNT>*>(place) = run;
  }

  template <int COUNT>
  DEVICE void read(const Real* place, int first) {
    const Run<Real, COUNT> run = *reinterpret_cast<const Run<Real, COUNT>*>(place);
#pragma unroll
    for (int k = 0; k < COUNT; ++k) at[first + k] = run.at[k];
  }

  DEVICE void write_runs(Real* block) const {
#pragma unroll
    for (int run = 0; run < 4; ++run) write<8>(block + padded(8 * lane()) + padded(256 * run), 8 * run);
  }

  DEVICE void read_runs(const Real* block) {
#pragma unroll
    for (int run = 0; run < 4; ++run) read<8>(block + padded(8 * lane()) + padded(256 * run), 8 * run);
  }

  DEVICE void write_comb(Real* block) const {
#pragma unroll
    for (int k = 0; k < 32; ++k) block[padded(comb_start()) + padded(8 * k)] = at[k];
  }

  DEVICE void read_comb(const Real* block) {
#pragma unroll
    for (int k = 0; k < 32; ++k) at[k] = block[padded(comb_start()) + padded(8 * k)];
  }
};

// A lane's runs of the block that starts at `first`, as they were read.
template <class Number>
struct Runs {
  Eight<Number> eights[4];

  DEVICE Runs(const Row<Number>& row, i64 first) {
    if (row.is_plain(first, BLOCK)) read(row, first + 8 * lane(), true);
    else read(row, first + 8 * lane(), false);
  }

  DEVICE void read(const Row<Number>& row, i64 first, bool plain) {
#pragma unroll
    for (int run = 0; run < 4; ++run) eights[run] = row.read(first + 256 * run, plain);
  }

  DEVICE RealOf<Number> operator[](int k) const { return eights[k / 8][k % 8]; }
};
