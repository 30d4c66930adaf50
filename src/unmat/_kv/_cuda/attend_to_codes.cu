// Attention over listed tokens, of which only those are decoded. It works in the codes' basis: the query is rotated
// into it, and the sums out of it. A key is its segment's mean plus its codes, and an exact key stands in for the mean.
#include "_kv/_cuda/decoding.cuh"
#include "attention/_cuda/attending.cuh"

struct AttendArgs {
  CodedArgs coded;
  const i64* length;
  i64 window;
  const i64* places;  // If STAGED, this and the next are as in stage_tokens.cu, whose copies are the codes and scales.
  i64 room;
  ListArgs list;
};

struct CodedSource {
  static constexpr int AT_ONCE = sizeof(Element) == 2 ? 3 : 2, TALLY = OWN_SIZE;
  using Sums = float[OWN_SIZE + 1];  // and the tally of the scales by which `excess` has gone into them

  struct Token {
    Elements base;
    Piece codes;
    Scales scales;
    int slot;  // among the exact ones, or -1
  };

  const CodedArgs& args;
  const Head head;
  const i64 *sink_positions, *places;
  const u32 coded;
  const Probe probe;
  const Rotator rotator;
  Probe rotated;
  float of_excess = 0;

  DEVICE CodedSource(const AttendArgs& all, u32 batch, u32 kv_head, const Probe& probe)
      : args(all.coded), head(args, batch * args.kv_heads + kv_head, STAGED ? all.room : args.capacity),
        sink_positions(args.sink_positions + batch * args.sink),
        places(all.places + blockIdx.x / u32(all.list.splits) * all.list.list_size),
        coded(coded_tokens(*all.length, all.window)), probe(probe), rotated(probe) {
    rotator.forward(rotated.at);
#pragma unroll
    for (int k = 0; k < OWN_SIZE; ++k) of_excess = fmaf(rotated.at[k], excess(k), of_excess);
    share_codebook();
  }

  DEVICE Token load(u32 position, i64 place, bool exists) const {
    Token token = {{}, {}, {}, -1};
    if (exists && (position >= coded || place < args.sink)) {
      if (position >= coded) token.slot = args.sink + position % u32(args.ring);
      if (place < args.sink && sink_positions[place] == position) token.slot = place;
    }
    const bool is_coded = exists && token.slot < 0;
    const Elements* base = is_coded ? head.means : head.exact;
    const u32 stored_at = STAGED && is_coded ? places[place] : position;
    if (is_coded) token.scales = head.scales[stored_at];
    if (is_coded && has_piece()) token.codes = head.codes[u64(stored_at) * ALL_PIECES];
    if (exists && has_piece()) token.base = base[(is_coded ? position / SEGMENT : 2 * token.slot) * ALL_PIECES];
    return token;
  }

  DEVICE float dot(const Token& token) const {
    const Coordinates key = raised(token.codes, 0);
    float of_base = 0, of_codes = -of_excess;
#pragma unroll
    for (int k = 0; k < OWN_SIZE; ++k)
      of_base = fmaf(probe.at[k], token.base[k], of_base), of_codes = fmaf(rotated.at[k], key[k], of_codes);
    return sum_of_crew(fmaf(of_codes, 4 * token.scales.of(0), of_base));
  }

  DEVICE void add(const Token& token, bool, float share, Sums& sums) const {
    Coordinates value = raised(token.codes, 1);
    const float scale = 4 * share * token.scales.of(1);
    sums[TALLY] += scale;
#pragma unroll
    for (int k = 0; k < OWN_SIZE; ++k) sums[k] = fmaf(scale, value[k], sums[k]);
    if (!__ballot_sync(ALL_LANES, token.slot >= 0)) return;
    Elements stored = {};
    if (token.slot >= 0 && has_piece()) stored = head.exact[(token.slot * 2 + 1) * ALL_PIECES];
#pragma unroll
    for (int k = 0; k < OWN_SIZE; ++k) value.at[k] = stored[k];
    rotator.forward(value.at);
#pragma unroll
    for (int k = 0; k < OWN_SIZE; ++k) sums[k] = fmaf(share, value[k], sums[k]);
  }

  DEVICE void restore(Sums& sums) const {
    Coordinates x;
#pragma unroll
    for (int k = 0; k < OWN_SIZE; ++k) x.at[k] = fmaf(-excess(k), sums[TALLY], sums[k]);
    rotator.back(x.at);
#pragma unroll
    for (int k = 0; k < OWN_SIZE; ++k) sums[k] = x[k];
    __syncthreads();  // The parts take the codebook's place.
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 2) void attend_to_codes(const __grid_constant__ AttendArgs args) {
  attend_to_list<CodedSource>(args.list, args);
}
