// From a tile's integer sums to y. Those who shared the tile add theirs up in pairs: first teams, and then blocks.
// Each time a warp keeps half of its chunks and gives the rest away. Down to one, both have it and one writes.
#include "_runtime/ptx/barrier.cuh"
#include "_runtime/ptx/cluster.cuh"
#include "_runtime/ptx/pdl.cuh"
#include "lattice/_cuda/tiles_sm90.cuh"

using Chunk = Run<int, 4>;

struct TileSums {
  const GemmArgs& args;
  const Job& job;
  const u32 team, rank;
  Mbarrier& has_sums;
  u32 first_chunk = 0;
  bool writes = true;
  float scales[2], bias[2];

  // A block shares at most one tile, its last.
  static DEVICE void expect_sums(const GemmArgs& args, Mbarrier& has_sums) {
    if (is_elected()) mbarrier_expect_bytes(has_sums, 32 * sizeof(Chunk) * max(1, CHUNKS >> args.teams));
  }

  DEVICE u32 stored_row(int k) const {
    return job.stored_top - job.top + min(job.top + 16 * rank + own_row() + k, u32(job.of(args).rows) - 1);
  }

  // The end of a tile would otherwise wait for L2.
  DEVICE void prefetch_factors(u32& scales_sink, u32& terms_sink) const {
    wait_for_prefetches();
    if (lane() % 4 == 0) prefetch_l1(job.of(args).scales + stored_row(0), scales_sink);  // A quad has the same rows.
    prefetch_l1(args.source.terms + job.batch * VECTORS + (32 * rank + lane()) % VECTORS, terms_sink);
  }

  DEVICE void finish(const int (&sums)[4 * CHUNKS]) {
    const MatrixArgs& matrix = job.of(args);
#pragma unroll
    for (int k = 0; k < 2; ++k)
      scales[k] = matrix.scales[stored_row(k)], bias[k] = matrix.bias ? widened(matrix.bias[stored_row(k)]) : 0;
    __syncwarp();  // A lane's slots are where the others have read codes.
    if (is_shared()) arrive_at_cluster();
    if (COLUMNS == 256 || args.teams == 1) return join_blocks<CHUNKS, 0>(sums);
    int kept[2 * CHUNKS];
    exchange<CHUNKS, 0, false>(sums, kept, team);
    join_blocks<CHUNKS / 2, CHUNKS / 2>(kept);
  }

  DEVICE bool is_shared() const { return job.stride > u32(args.teams); }

  template <int COUNT, int USED>
  DEVICE void join_blocks(const int* sums) {
    if (!is_shared()) return write<COUNT>(sums);
    int kept[4 * ((COUNT + 1) / 2)];
    exchange<COUNT, USED, true>(sums, kept, blockIdx.x % CLUSTER);
    write<(COUNT + 1) / 2>(kept);
  }

  // A warp's sums pass through the place of its own rows in the ring of codes, 4 chunks to a stage.
  DEVICE Chunk* slot(u32 of_team, int chunk) const {
    const u32 stage = of_team * CODE_STAGES + chunk / 4;
    return reinterpret_cast<Chunk*>(shared_memory() + CODES_AT) +
           (128 * (stage * u32(args.team_warps) + rank) + chunk % 4 * 32 + lane());
  }

  template <int COUNT, int USED, bool BETWEEN_BLOCKS>
  DEVICE void exchange(const int* sums, int* kept, bool is_upper) {
    constexpr int HALF = (COUNT + 1) / 2, UPPER = COUNT - HALF;
    if (BETWEEN_BLOCKS) wait_for_arrivals();
#pragma unroll
    for (int chunk = 0; chunk < HALF; ++chunk) {
      Chunk given;
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        const int lower = sums[4 * chunk + k], upper = sums[4 * (UPPER + chunk) + k];
        kept[4 * chunk + k] = is_upper ? upper : lower, given.at[k] = is_upper ? lower : upper;
      }
      if (BETWEEN_BLOCKS) send<4>(!is_upper, slot(team, USED + chunk), reinterpret_cast<float*>(given.at), has_sums);
      else *slot(team, USED + chunk) = given;
    }
    // A barrier of the whole block would count on the producers' exit, and hangs under racecheck.
    BETWEEN_BLOCKS ? wait_for_cluster_at<32>(has_sums) : wait_at_barrier<THREADS>();
#pragma unroll
    for (int chunk = 0; chunk < HALF; ++chunk) {
      const Chunk received = *slot(BETWEEN_BLOCKS ? team : 1 - team, USED + chunk);
#pragma unroll
      for (int k = 0; k < 4; ++k) kept[4 * chunk + k] += received.at[k];
    }
    first_chunk += is_upper * UPPER, writes &= UPPER || !is_upper;
  }

  template <int COUNT>
  DEVICE void write(const int* sums) const {
    constexpr int AT_ONCE = COUNT < 8 ? COUNT : 8;
    const u32 rows = job.of(args).rows, row = job.top + 16 * rank + own_row();
    const u32 vector = job.batch * VECTORS + 4 * first_chunk + lane() % 4;
    if (row >= rows || !writes) return;
    const bool is_plain = rows % 2 == 0 && !args.source.places;
    const VectorTerms* terms = args.source.terms + vector;
    Element* y = job.of(args).y + row;
    u8* plain = reinterpret_cast<u8*>(y + u64(vector) * rows);
    const int vectors_left = u32(args.source.vectors) - vector;
    VectorTerms coming[AT_ONCE];  // A group's are read before the last group's writes, which would hold them up.
#pragma unroll
    for (int k = 0; k < AT_ONCE; ++k) coming[k] = terms[4 * k];
#pragma unroll
    for (int first = 0; first < COUNT; first += AT_ONCE) {
      u32 pairs[AT_ONCE];
#pragma unroll
      for (int k = 0; k < AT_ONCE; ++k) {
        const int* chunk = sums + 4 * (first + k);
        pairs[k] = rounded_pair(Element{}, coming[k].product(chunk, 1, scales[0], bias[0]),
                                coming[k].product(chunk + 2, 1, scales[1], bias[1]));
        if (first + AT_ONCE < COUNT) coming[k] = terms[4 * (first + AT_ONCE + k)];
      }
      if (is_plain) {
#pragma unroll
        for (int k = 0; k < AT_ONCE; ++k)
          if (const u32 ahead = 4 * (first + k); int(ahead) < vectors_left)
            *reinterpret_cast<u32*>(plain + u64(rows) * u32(ahead * sizeof(Element))) = pairs[k];
      } else {
        int places[AT_ONCE];
#pragma unroll
        for (int k = 0; k < AT_ONCE; ++k) places[k] = place_of(args.source, vector + 4 * (first + k));
#pragma unroll
        for (int k = 0; k < AT_ONCE; ++k)
          if (Element* to = y + u64(u32(places[k])) * rows; places[k] >= 0)
            to[row + 1 < rows].bits = pairs[k] >> 16, to[0].bits = pairs[k];
      }
    }
  }
};
