// Hopper's mbarriers, which count arrivals and the bytes of asynchronous copies.
#include "_runtime/ptx/common.cuh"

// In shared memory. A phase ends when `arrivals` have come, with the bytes that they announced.
struct alignas(8) Mbarrier { u32 arrivals : 12, pending : 12, phase : 8, bytes; };

#ifdef __CUDACC__

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE void mbarrier_init(Mbarrier& barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;"
               ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

// Sets up a ring's full barriers and then its empty ones. Lanes that each took one would take turns, with a fence each.
template <int COUNT>
DEVICE void mbarrier_init_ring(Mbarrier* barriers, u32 consumers) {
#pragma unroll
  for (int k = 0; k < 2 * COUNT - 1; ++k)
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 ::"r"(shared_address(barriers + k)), "r"(k < COUNT ? 1 : consumers) : "memory");
  mbarrier_init(barriers[2 * COUNT - 1], consumers);
}

DEVICE void mbarrier_arrive(Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

DEVICE void mbarrier_wait(u32 phase, Mbarrier& barrier) {
  asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;"
               "@!ended bra again; }" ::"r"(shared_address(&barrier)), "r"(phase & 1) : "memory");
}

#else

DEVICE void mbarrier_init(Mbarrier& barrier, u32 arrivals) {
  barrier.arrivals = barrier.pending = arrivals, barrier.phase = barrier.bytes = 0;
}

template <int COUNT>
DEVICE void mbarrier_init_ring(Mbarrier* barriers, u32 consumers) {
  for (int k = 0; k < 2 * COUNT; ++k) mbarrier_init(barriers[k], k < COUNT ? 1 : consumers);
}

DEVICE void end_phase_if_due(Mbarrier& barrier) {
  if (barrier.pending == 0 && barrier.bytes == 0) barrier.pending = barrier.arrivals, ++barrier.phase;
}

DEVICE void mbarrier_arrive(Mbarrier& barrier) { --barrier.pending, end_phase_if_due(barrier); }

DEVICE void mbarrier_wait(u32 phase, Mbarrier& barrier) {
  while (barrier.phase % 2 == phase % 2) host::yield();
}

#endif
