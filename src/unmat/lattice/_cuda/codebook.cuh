// From a block's BITS codes to its 8 weights. A codeword is 8 nibbles of 0 to 4, so two levels add up without a carry.
// A weight's integer is 4 times its byte, less its coordinate's offset.
#include "_runtime/ptx/mma_int8.cuh"

// As a part of the module they need no allocation or upload, which would break the capture of a graph.
// Byte k holds coordinate k, and above it coordinate k + 4.
__device__ const u32 CODEWORDS[256] = {NIBBLES};

DEVICE constexpr int offset_of(int coordinate) {
  constexpr int offsets[8] = {OFFSETS};
  return offsets[coordinate];
}

// `codeword` gives the nibbles of a level.
template <class Lookup>
DEVICE Octet bytes_of(Lookup codeword) {
  constexpr u32 HIGH = 0xf0f0f0f0;
  u32 fine = codeword(0), coarse = 0;
  if constexpr (BITS > 1) fine += 2 * codeword(1);
  if constexpr (BITS > 2) coarse = codeword(2);
  if constexpr (BITS > 3) coarse += 2 * codeword(3);
  const u32 second = ((fine & HIGH) >> 4) + ((coarse & HIGH) >> 2);
  return {BITS > 2 ? fine + 4 * coarse - 16 * second : fine & ~HIGH, second};
}
