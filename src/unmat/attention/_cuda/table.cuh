// Scores keys from their codes, by a table of what each value of each byte adds.
//
// A row of the table is 128 bytes, which span the banks: a column of four floats for each byte of an 8-byte word.
// The floats belong to four query heads, or are four copies of one. Lane l looks up byte j ^ l at step j, so
// a warp's lookups never collide, whatever the codes. The terms are summed as a tree, which that reordering
// maps onto itself: equal codes get equal scores, to the bit, in every lane and every kernel.
#include "attention/_cuda/codes.cuh"

using Query = QUERY;

constexpr int DIMENSIONS_IN_ALL = SUBVECTORS * SUBVECTOR_SIZE;
constexpr int WORDS = (WIDTH + 7) / 8, LOOKUPS = WIDTH < 8 ? WIDTH : 8;
constexpr int WORD_TABLE_BYTES = 256 * 128, TABLE_BYTES = WORDS * WORD_TABLE_BYTES;

// A KV head of the whole batch is a row, and has GROUP query heads.
struct IndexArgs {
  const Centroid* centroids;
  const u8* codes;
  i64 code_rows;
  const int* positions;
  i64 capacity;
  const i64* counters;  // Without them, the index is full and has no padding.
  i64 kv_heads;
};

// The real tokens of a row.
struct Tokens {
  int count;
  const int* positions;  // not given if they equal the ranks

  DEVICE Tokens(const IndexArgs& index, u32 row) : count(index.capacity), positions(nullptr) {
    if (!index.counters) return;
    const u32 batch = row / u32(index.kv_heads);
    count = index.counters[COUNTS + batch];
    if (int(index.counters[LENGTH]) != count) positions = index.positions + batch * index.capacity;
  }
  DEVICE int position(int rank) const { return positions ? positions[rank] : rank; }
};

template <int HEADS>
struct alignas(4 * HEADS) Scores {
  float of[HEADS];
  DEVICE Scores operator+(Scores other) const {
#pragma unroll
    for (int head = 0; head < HEADS; ++head) other.of[head] += of[head];
    return other;
  }
};

// The codes of as many consecutive keys as one load fetches. It starts at a multiple of that many.
constexpr int RUN = WIDTH <= 2 ? 8 : WIDTH <= 16 ? 16 / WIDTH : 1;
struct alignas(RUN * WIDTH % 16 ? 8 : 16) Run { u32 quarters[RUN * WIDTH / 4]; };

DEVICE const Run* runs_of(const IndexArgs& index, u32 row) {
  return reinterpret_cast<const Run*>(index.codes + row * index.code_rows * WIDTH);
}

template <int HEADS>
struct Table {
  static constexpr int BYTES = TABLE_BYTES + (WIDTH * PER_BYTE * CENTROIDS * HEADS * 4 + 15) / 16 * 16;
  static constexpr int DOT_LANES = SUBVECTOR_SIZE >= 64 ? 8 : SUBVECTOR_SIZE >= 32 ? 4 : SUBVECTOR_SIZE >= 16 ? 2 : 1;

  char* memory;
  int columns[LOOKUPS];  // where in a row this lane reads at each step

  DEVICE explicit Table(char* memory) : memory(memory) {
#pragma unroll
    for (int step = 0; step < LOOKUPS; ++step) {
      columns[step] = (step ^ lane() % 8) * 16 + (HEADS == 1 ? lane() / 8 * 4 : 0);
      keep_in_register(columns[step]);
    }
  }

  // The product of a centroid with its part of the query. Bytes vary fastest, as the table's columns do.
  DEVICE Scores<HEADS>& dot(u32 byte, u32 part, u32 code) const {
    return reinterpret_cast<Scores<HEADS>*>(memory + TABLE_BYTES)[(part * CENTROIDS + code) * WIDTH + byte];
  }

  // `query` is contiguous, with `heads` to use. Ends with a barrier.
  DEVICE void build(const IndexArgs& index, u32 row, const Query* query, int heads) const {
    const Centroid* centroids = index.centroids + u64(row) * (SUBVECTORS * CENTROIDS * CENTROID_SIZE);
    constexpr u32 ITEMS = SUBVECTORS * CENTROIDS * DOT_LANES;
#pragma unroll 4
    for (u32 done = 0; done < ITEMS; done += THREADS) {
      const u32 item = done + threadIdx.x, entry = min(item, ITEMS - 1) / DOT_LANES, subvector = entry / CENTROIDS;
      if (ITEMS % THREADS && item - lane() >= ITEMS) break;
      const Centroid* centroid = centroids + entry * CENTROID_SIZE + item % DOT_LANES;
      Scores<HEADS> sum = {};
#pragma unroll
      for (int head = 0; head < HEADS; ++head) {
        const Query* part = query + min(head, heads - 1) * DIMENSIONS_IN_ALL + subvector * SUBVECTOR_SIZE;
#pragma unroll
        for (int d = 0; d < SUBVECTOR_SIZE; d += DOT_LANES)
          if (d + DOT_LANES <= SUBVECTOR_SIZE || d + item % DOT_LANES < SUBVECTOR_SIZE)
            sum.of[head] = fmaf(widened((part + item % DOT_LANES)[d]), widened(centroid[d]), sum.of[head]);
#pragma unroll
        for (int gap = 1; gap < DOT_LANES; gap *= 2) sum.of[head] += __shfl_xor_sync(ALL_LANES, sum.of[head], gap);
      }
      if (item >= ITEMS || item % DOT_LANES) continue;
      dot(subvector / PER_BYTE, subvector % PER_BYTE, entry % CENTROIDS) = sum;
    }
    __syncthreads();
    spread_dots();
    __syncthreads();
  }

  DEVICE void spread_dots() const {
    constexpr u32 VALUES = 1 << BITS * PER_BYTE, CELLS = WORDS * VALUES * 8;
#pragma unroll 4
    for (u32 done = 0; done < CELLS; done += THREADS) {
      const u32 cell = done + threadIdx.x, column = cell % 8, value = cell / 8 % VALUES, word = cell / 8 / VALUES;
      if (CELLS % THREADS && cell >= CELLS) break;
      const u32 byte = 8 * word + column % LOOKUPS;
      Scores<HEADS> sum = {};
#pragma unroll
      for (u32 part = 0; part < PER_BYTE; ++part)
        if (WIDTH * PER_BYTE == SUBVECTORS || byte * PER_BYTE + part < SUBVECTORS)
          sum = sum + dot(byte, part, (value >> part * BITS) % CENTROIDS);
      reinterpret_cast<Scores<4>*>(memory + word * WORD_TABLE_BYTES)[8 * value + column] =
          Scores<4>{{sum.of[0], sum.of[1 % HEADS], sum.of[2 % HEADS], sum.of[3 % HEADS]}};
    }
  }

  DEVICE Scores<HEADS> score_word(const Run& run, int key, int word) const {
    const int first = key * WIDTH + 8 * word;
    const u32 flip = lane() % LOOKUPS * 0x1111, low = run.quarters[first / 4];
    const u32 high = run.quarters[first / 4 + LOOKUPS / 8];
    const u32 halves[2] = {__byte_perm(low, high, 0x3210 ^ flip), __byte_perm(low, high, 0x7654 ^ flip)};
    Scores<HEADS> terms[LOOKUPS];
#pragma unroll
    for (int step = 0; step < LOOKUPS; ++step) {
      // One instruction picks the byte, multiplies it by the size of a row, and adds the column.
      const u32 offset = __dp4a(halves[step / 4], 128u << (first + step) % 4 * 8, u32(columns[step]));
      terms[step] = *reinterpret_cast<const Scores<HEADS>*>(memory + word * WORD_TABLE_BYTES + offset);
    }
#pragma unroll
    for (int gap = 1; gap < LOOKUPS; gap *= 2)
#pragma unroll
      for (int step = 0; step < LOOKUPS; step += 2 * gap) terms[step] = terms[step] + terms[step + gap];
    return terms[0];
  }

  // `key` must be a constant, for the run to stay in registers.
  DEVICE Scores<HEADS> score(const Run& run, int key) const {
    Scores<HEADS> sum = score_word(run, key, 0);
#pragma unroll
    for (int word = 1; word < WORDS; ++word) sum = sum + score_word(run, key, word);
    return sum;
  }
};
