// A barrier among COUNT threads of a block, of which some may go on at once.
#include "_runtime/ptx/common.cuh"

#ifdef __CUDACC__
template <int COUNT> DEVICE void arrive_at_barrier() { asm volatile("bar.arrive 3, %0;" ::"n"(COUNT) : "memory"); }
template <int COUNT> DEVICE void wait_at_barrier() { asm volatile("bar.sync 3, %0;" ::"n"(COUNT) : "memory"); }
#else
template <int COUNT> DEVICE void arrive_at_barrier() { __syncthreads(); }
template <int COUNT> DEVICE void wait_at_barrier() { __syncthreads(); }
#endif
