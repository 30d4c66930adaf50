// Reads for a kernel that keeps memory busy by itself, where having L2 fetch more would only delay other reads.
#include "_runtime/ptx/pdl.cuh"

#ifdef __CUDACC__
DEVICE void read_once(u32 (&words)[4], const void* address) {
  asm volatile("ld.global.nc.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(address));
}
#else
DEVICE void read_once(u32 (&words)[4], const void* address) { read_ahead<4>(words, address); }
#endif
