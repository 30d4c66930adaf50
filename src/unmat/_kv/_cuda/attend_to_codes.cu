// Attention over listed tokens, of which only those are decoded. It works in the codes' basis: the query is rotated
// into it, and the sums out of it. A key is its segment's mean plus its codes, and an exact key stands in for the mean.
#include "_kv/_cuda/decoding.cuh"
#include "attention/_cuda/attending.cuh"

struct AttendArgs {
  CodedArgs coded;
  const i64* length;
  i64 window;
  ListArgs list;
};

struct CodedSource {
  struct Token {
    Piece base;
    Codes codes;
    Scales scales;
    int slot;  // among the exact ones, or -1
  };

  const CodedArgs& args;
  const Head head;
  const i64* sink_positions;
  const u32 coded;
  const Probe probe;
  const Rotator rotator;
  const Decoder decoder{shared_memory() + blockDim.x / CREW * PART_SIZE * sizeof(float)};
  Probe rotated;

  DEVICE CodedSource(const AttendArgs& all, u32 batch, u32 kv_head, const Probe& probe)
      : args(all.coded), head(args, batch * args.kv_heads + kv_head),
        sink_positions(args.sink_positions + batch * args.sink), coded(coded_tokens(*all.length, all.window)),
        probe(probe), rotated(probe) {
    rotator.forward(rotated.at);
  }

  DEVICE Token load(u32 position, i64 place, bool exists) const {
    Token token = {{}, {}, {}, -1};
    if (exists && (position >= coded || place < args.sink)) {
      if (position >= coded) token.slot = args.sink + position % u32(args.ring);
      if (place < args.sink && sink_positions[place] == position) token.slot = place;
    }
    const bool is_coded = exists && token.slot < 0;
    const Piece* base = is_coded ? head.means : head.exact;
    if (is_coded) token.scales = head.scales[position];
    if (is_coded && has_block()) token.codes = head.codes[u64(position) * BLOCKS];
    if (exists && has_block()) token.base = base[(is_coded ? position / SEGMENT : 2 * token.slot) * BLOCKS];
    return token;
  }

  DEVICE float dot(const Token& token) const {
    const Coordinates key = decoder(token.codes, 0);
    float of_base = 0, of_codes = 0;
#pragma unroll
    for (int k = 0; k < 8; ++k)
      of_base = fmaf(probe.at[k], token.base[k], of_base), of_codes = fmaf(rotated.at[k], key[k], of_codes);
    return sum_of_crew(fmaf(of_codes, 4 * token.scales.of(0), of_base));
  }

  DEVICE Coordinates value(const Token& token) const {
    Coordinates value = decoder(token.codes, 1);
#pragma unroll
    for (float& own : value.at) own *= 4 * token.scales.of(1);
    if (!__ballot_sync(ALL_LANES, token.slot >= 0)) return value;
    Piece stored = {};
    if (token.slot >= 0 && has_block()) stored = head.exact[(token.slot * 2 + 1) * BLOCKS];
    Coordinates exact;
#pragma unroll
    for (int k = 0; k < 8; ++k) exact.at[k] = stored[k];
    rotator.forward(exact.at);
#pragma unroll
    for (int k = 0; k < 8; ++k) value.at[k] += exact[k];
    return value;
  }

  DEVICE void restore(float (&sums)[8]) const { rotator.back(sums); }
};

extern "C" __global__ __launch_bounds__(256, 2) void attend_to_codes(const __grid_constant__ AttendArgs args) {
  attend_to_list<CodedSource>(args.list, args);
}
