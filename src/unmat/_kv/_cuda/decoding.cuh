// From a lane's codes to its rotated coordinates.
#include "_kv/_cuda/coded.cuh"

// The whole block calls this first.
DEVICE void share_codebook() { Codewords().share(), __syncthreads(); }

// Gives quarters of a key's or a value's integers, plus `excess`. Under these bits a byte is a float already.
DEVICE Coordinates raised(const Piece& codes, int which) {
  Coordinates x;
#pragma unroll
  for (int block = 0; block < 2; ++block) {
    const Octet bytes = codes.weights(2 * block + which);
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const u32 bits = __byte_perm(k < 4 ? bytes.first : bytes.second, 0x43000000, 0x7044 + 0x100 * (k % 4));
      x.at[8 * block + k] = __uint_as_float(bits);
    }
  }
  return x;
}

DEVICE constexpr float excess(int k) { return 128 + offset_of(k % 8) / 4.f; }
