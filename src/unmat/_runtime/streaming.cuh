// What keeps memory busy across the ends of short kernels, with host twins as in portable.cuh.
// A kernel that is launched early may only prefetch until it has called wait_for_earlier_kernels.
#include "_runtime/portable.cuh"

#if defined(__CUDACC__) && __CUDA_ARCH__ >= 900
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
DEVICE void let_next_kernel_start() {}
DEVICE void wait_for_earlier_kernels() {}
#endif

#ifdef __CUDACC__

DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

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

DEVICE void prefetch_to_l2(const void* address) { *static_cast<const volatile char*>(address); }

template <int COUNT>
DEVICE void read_ahead(u32* words, const void* address) {
  struct alignas(4 * COUNT) Words { u32 at[COUNT]; };
  const Words found = *static_cast<const Words*>(address);
  memcpy(words, &found, sizeof found);
}

#endif
