// Messages between the shared memories of a cluster's CLUSTER blocks on Hopper, with host twins as in portable.cuh.
// A barrier for the whole cluster would wait for all of a thread's memory traffic, which takes microseconds.
#include "_runtime/warpgroup.cuh"

#ifdef __CUDACC__

// Sets up a gate that opens once, when so many bytes have been sent.
DEVICE void expect(Gate& gate, u32 bytes) {
  set_up(gate, 1);
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(shared_address(&gate)), "r"(bytes) : "memory");
}

// Every thread calls it, after the gates are set up and before anything is sent.
DEVICE void start_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

DEVICE u32 address_in(int block, const void* own) {
  u32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(block));
  return address;
}

// Writes 2 or 4 words to the same place in a block, and counts them at its gate.
template <int COUNT>
DEVICE void send(int block, void* place, const float* words, Gate& gate) {
  const u32 to = address_in(block, place), counter = address_in(block, &gate);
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
DEVICE void wait_for_cluster_at(Gate& gate) {
  if constexpr (CLUSTER == 1)
    asm volatile("bar.sync 1, %0;" ::"n"(COUNT) : "memory");
  else
    asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 ended, [%0], 0;"
                 "@!ended bra again; }" ::"r"(shared_address(&gate)) : "memory");
}

#else

DEVICE void expect(Gate& gate, u32 bytes) { set_up(gate, 1), gate.bytes = bytes, arrive(gate); }
DEVICE void start_cluster() { host::wait(host::cluster_barrier); }

template <int COUNT>
DEVICE void send(int block, void* place, const float* words, Gate& gate) {
  const auto offset = host::current->block[block - int(blockIdx.x % CLUSTER)].shared.data() - shared_memory();
  memcpy(static_cast<char*>(place) + offset, words, 4 * COUNT);
  Gate& theirs = *reinterpret_cast<Gate*>(reinterpret_cast<char*>(&gate) + offset);
  theirs.bytes -= 4 * COUNT, open_if_due(theirs);
}

template <int COUNT>
DEVICE void wait_for_cluster_at(Gate& gate) { wait_for_end_of(0, gate); }

#endif
