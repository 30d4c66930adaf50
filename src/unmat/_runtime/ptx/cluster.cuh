// Distributed shared memory: messages between the CLUSTER blocks of a cluster on Hopper.
// A barrier for the whole cluster would wait for all of a thread's memory traffic, which takes microseconds.
#include "_runtime/ptx/mbarrier.cuh"

#ifdef __CUDACC__

// Sets up an mbarrier that opens once, when so many bytes have been sent.
DEVICE void mbarrier_expect_bytes(Mbarrier& barrier, u32 bytes) {
  mbarrier_init(barrier, 1);
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(shared_address(&barrier)), "r"(bytes) : "memory");
}

// Every thread calls it, after the mbarriers are set up and before anything is sent.
DEVICE void start_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// The same in two halves, for warps that have each set up their own.
DEVICE void arrive_at_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

DEVICE void wait_for_arrivals() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

DEVICE u32 address_in(int block, const void* own) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(block));
  return address;
}

// Writes 2 or 4 words to the same place in a block, and counts them at its mbarrier.
template <int COUNT>
DEVICE void send(int block, void* place, const float* words, Mbarrier& barrier) {
  const u32 to = address_in(block, place), counter = address_in(block, &barrier);
  struct alignas(4 * COUNT) Message { float at[COUNT]; } message;
  for (int k = 0; k < COUNT; ++k) message.at[k] = words[k];
  if constexpr (CLUSTER == 1)  // A lone block may not use the cluster's stores.
    *static_cast<Message*>(place) = message;
  else if constexpr (COUNT == 2)
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2, %3}, [%1];"
                 ::"r"(to), "r"(counter), "f"(words[0]), "f"(words[1]) : "memory");
  else
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
                 ::"r"(to), "r"(counter), "f"(words[0]), "f"(words[1]), "f"(words[2]), "f"(words[3]) : "memory");
}

// COUNT threads of the block call it, among them all that send.
template <int COUNT>
DEVICE void wait_for_cluster_at(Mbarrier& barrier) {
  if constexpr (CLUSTER == 1)
    asm volatile("bar.sync 1, %0;" ::"n"(COUNT) : "memory");
  else
    asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 ended, [%0], 0;"
                 "@!ended bra again; }" ::"r"(shared_address(&barrier)) : "memory");
}

#else

DEVICE void mbarrier_expect_bytes(Mbarrier& barrier, u32 bytes) {
  mbarrier_init(barrier, 1), barrier.bytes = bytes, mbarrier_arrive(barrier);
}

DEVICE void start_cluster() { host::sync_cluster(); }
DEVICE void arrive_at_cluster() {}
DEVICE void wait_for_arrivals() { host::sync_cluster(); }

template <int COUNT>
DEVICE void send(int block, void* place, const float* words, Mbarrier& barrier) {
  const auto offset = host::shared_memory(block - int(blockIdx.x % CLUSTER)) - shared_memory();
  memcpy(static_cast<char*>(place) + offset, words, 4 * COUNT);
  Mbarrier& theirs = *reinterpret_cast<Mbarrier*>(reinterpret_cast<char*>(&barrier) + offset);
  theirs.bytes -= 4 * COUNT, end_phase_if_due(theirs);
}

template <int COUNT>
DEVICE void wait_for_cluster_at(Mbarrier& barrier) { mbarrier_wait(0, barrier); }

#endif
