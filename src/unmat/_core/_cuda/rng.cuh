// The words of rng.py.
#include "_runtime/ptx/common.cuh"

constexpr u64 GOLDEN = 0x9e3779b97f4a7c15ULL;

DEVICE u64 mixed(u64 z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ULL;
  z = (z ^ z >> 27) * 0x94d049bb133111ebULL;
  return z ^ z >> 31;
}

DEVICE u64 counted(i64 counter) { return u64(counter + 1) * GOLDEN; }
DEVICE u64 word(u64 key, i64 counter) { return mixed(key + counted(counter)); }

// A quicker hash, for noise that nothing else has to reproduce.
DEVICE u32 mix(u32 x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}
