// A warp's product on Tensor Cores, from sm_80 up, with a host twin as in portable.cuh.
// It adds 16 rows x 8 columns to `sums`. A register of an operand holds two 16-bit numbers or one TF32 number.
// Lanes with the same l % 4 hold the same depths: `rows` has those of rows l / 4 and that + 8, and then more of
// the same two rows; `columns` has those of column l / 4. `sums` has columns 2 (l % 4) and the next, of both rows.
// Tensor Cores round their sums towards zero, so a long sum has to be moved to ordinary additions now and then.
#include "_runtime/portable.cuh"

struct TensorFloat { u32 bits; };  // a float whose lowest 13 bits are ignored

#ifdef __CUDACC__

#define ADD_PRODUCT(Type, depth, type)                                                                     \
  DEVICE void add_product(Type, float (&sums)[4], const u32 (&rows)[4], const u32 (&columns)[2]) {         \
    asm("mma.sync.aligned.m16n8" depth ".row.col.f32." type "." type ".f32 "                               \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                  \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                       \
        : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(columns[0]), "r"(columns[1]));       \
  }

ADD_PRODUCT(Half, "k16", "f16")
ADD_PRODUCT(BFloat16, "k16", "bf16")
ADD_PRODUCT(TensorFloat, "k8", "tf32")

#else

template <class Type>
DEVICE double dot_of_registers(Type, u32 a, u32 b) {
  const auto at = [](u32 bits) { return double(widened(Type{static_cast<unsigned short>(bits)})); };
  return at(a) * at(b) + at(a >> 16) * at(b >> 16);
}

DEVICE double dot_of_registers(TensorFloat, u32 a, u32 b) {
  return double(__uint_as_float(a & ~0x1fffu)) * __uint_as_float(b & ~0x1fffu);
}

template <class Type>
DEVICE void add_product(Type type, float (&sums)[4], const u32 (&rows)[4], const u32 (&columns)[2]) {
  const int own = threadIdx.x % 32;
  u64 of_columns[8];
  memcpy(of_columns, host::exchange(u64(columns[1]) << 32 | columns[0]) + own % 4 * 8, sizeof of_columns);
  for (int row = 0; row < 2; ++row) {
    const uint64_t* of_row = host::exchange(u64(rows[row + 2]) << 32 | rows[row]) + own / 4 * 4;
    for (int column = 0; column < 2; ++column) {
      double sum = sums[2 * row + column];
      for (int k = 0; k < 8; ++k)
        sum += dot_of_registers(type, of_row[k / 2] >> k % 2 * 32, of_columns[4 * column + k / 2] >> k % 2 * 32);
      sums[2 * row + column] = fabs(float(sum)) > fabs(sum) ? nextafterf(sum, 0) : sum;
    }
  }
}

#endif
