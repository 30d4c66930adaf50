// Programmatic dependent launch, and the prefetches that keep memory busy across the ends of short kernels.
// A kernel that is launched with `pdl` may only prefetch until it has called pdl_wait.
#include "_runtime/ptx/common.cuh"

#if defined(__CUDACC__) && __CUDA_ARCH__ >= 900
DEVICE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Asks L2 for an aligned multiple of 16 bytes. TMA does that, so no read has to queue behind it.
DEVICE void prefetch_l2(const void* address, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// Brings a sector to L1, by copying an aligned word of it to a `sink` in shared memory that nothing reads.
// A load would hold up whatever shares its scoreboard, and prefetch.global.L1 costs microseconds.
DEVICE void prefetch_l1(const void* address, u32& sink) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(u32(__cvta_generic_to_shared(&sink))), "l"(address));
}

// Before a thread uses its sinks again
DEVICE void wait_for_prefetches() { asm volatile("cp.async.wait_all;"); }
#else
DEVICE void pdl_launch_dependents() {}
DEVICE void pdl_wait() {}
DEVICE void prefetch_l2(const void*, u32) {}
DEVICE void prefetch_l1(const void*, u32&) {}
DEVICE void wait_for_prefetches() {}
#endif

#ifdef __CUDACC__

// Reads 1, 2 or 4 words that nothing is writing, and has L2 fetch their neighbours too.
template <int COUNT>
DEVICE void read_ahead(u32* words, const void* address) {
  if constexpr (COUNT == 1)
    asm volatile("ld.global.nc.L2::128B.b32 %0, [%1];" : "=r"(words[0]) : "l"(address));
  else if constexpr (COUNT == 2)
    asm volatile("ld.global.nc.L2::128B.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(address));
  else
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(address));
}

#else

template <int COUNT>
DEVICE void read_ahead(u32* words, const void* address) {
  struct alignas(4 * COUNT) Words { u32 at[COUNT]; };
  const Words found = *static_cast<const Words*>(address);
  memcpy(words, &found, sizeof found);
}

#endif
