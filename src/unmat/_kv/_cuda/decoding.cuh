// From a block's codes to its rotated coordinates, through a codebook in shared memory.
#include "_kv/_cuda/coded.cuh"
#include "lattice/_cuda/codebook.cuh"

struct Decoder {
  u32* const words;

  // The whole block makes it.
  DEVICE explicit Decoder(char* room) : words(reinterpret_cast<u32*>(room)) {
    for (int code = threadIdx.x; code < 256; code += blockDim.x) words[code] = CODEWORDS[code];
    __syncthreads();
  }

  // It gives quarters of the integers. Under these bits a byte is a float already.
  DEVICE Coordinates operator()(const Codes& codes, int which) const {
    const Octet bytes = bytes_of([&](int level) { return words[codes.byte(BITS * which + level)]; });
    Coordinates block;
#pragma unroll
    for (int k = 0; k < 8; ++k) {
      const u32 raised = __byte_perm(k < 4 ? bytes.first : bytes.second, 0x47000000, 0x7404 + 0x10 * (k % 4));
      block.at[k] = __uint_as_float(raised) - (32768 + offset_of(k) / 4.f);
    }
    return block;
  }
};
