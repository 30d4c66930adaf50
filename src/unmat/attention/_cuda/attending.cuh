// Attention of one query over listed tokens. A block takes a share of a head's list, each crew of lanes keeps
// a running softmax of its own tokens, and the parts are merged in a fixed order.
#include "attention/_cuda/vectors.cuh"

// A part is the greatest logit so far (in powers of two), the sum of the weights under it, and of the values.
enum Part { PEAK, MASS, SUMS };
constexpr int PART_SIZE = SUMS + DIMENSIONS;
constexpr float NO_PEAK = -3.4e38f;  // finite, so that differences from it are numbers
constexpr float LOG2_E = 1.4426950408889634f;

struct ListArgs {
  i64 tokens;
  const Element* query;
  i64 query_batch_stride;
  i64 query_head_stride;
  i64 query_column_stride;
  const WEIGHT* weights;
  i64 weights_batch_stride;
  i64 weights_head_stride;
  i64 weights_token_stride;
  const i64* indices;
  const i64* lengths;
  i64 list_size;
  i64 heads;
  i64 group;
  i64 splits;
  double scale;
  double softcap;  // or 0
  const float* sinks;  // a logit for each head, which takes weight and has no value; or null
  float* parts;  // for merge_parts, if a head has several blocks
  Element* output;
};

struct MergeArgs {
  const float* parts;
  i64 splits;
  i64 heads;
  const float* sinks;
  Element* output;
};

// The block merges them into one part or, if there is no place for that, into the output.
DEVICE void merge(const float* parts, int count, float* merged, const float* sink, Element* output) {
  for (int d = threadIdx.x; d < DIMENSIONS; d += blockDim.x) {
    float peak = NO_PEAK, mass = 0, sum = 0;
#pragma unroll 8
    for (int part = 0; part < count; ++part) peak = fmaxf(peak, parts[part * PART_SIZE + PEAK]);
#pragma unroll 8
    for (int part = 0; part < count; ++part) {
      const float* own = parts + part * PART_SIZE;
      const float share = power_of_two(own[PEAK] - peak);
      mass = fmaf(share, own[MASS], mass);
      sum = fmaf(share, own[SUMS + d], sum);
    }
    if (!merged && sink && mass != 0) mass += power_of_two(*sink * LOG2_E - peak);
    if (!merged) store(output[d], mass == 0 ? 0 : sum / mass);
    else merged[SUMS + d] = sum;
    if (merged && d == 0) merged[PEAK] = peak, merged[MASS] = mass;
  }
}

// A Source loads a Token, gives its logit, and adds up its value, which it may do in a basis of its own.
template <class Source, class SourceArgs>
DEVICE void attend_to_list(const ListArgs& args, const SourceArgs& of_source) {
  constexpr int AT_ONCE = Source::AT_ONCE;
  const u32 splits = args.splits, heads = args.heads, row = blockIdx.x / splits;
  const u32 batch = row / heads, head = row % heads, kv_head = head / u32(args.group);
  const int crews = blockDim.x / CREW, crew = threadIdx.x / CREW, stride = crews * AT_ONCE;
  const i64* list = args.indices + row * args.list_size;
  const i64 length = min(args.lengths[row], args.list_size), first = blockIdx.x % splits * stride;
  const Element* query = args.query + batch * args.query_batch_stride + head * args.query_head_stride;
  const WEIGHT* weights = args.weights + batch * args.weights_batch_stride + head * args.weights_head_stride;
  const float cap = args.softcap * LOG2_E, scale = args.scale * 1.4426950408889634;

  i64 coming[AT_ONCE];
#pragma unroll
  for (int k = 0; k < AT_ONCE; ++k) coming[k] = list[min(first + k * crews + crew, args.list_size - 1)];
  const Source source(of_source, batch, kv_head, Probe(query, args.query_column_stride));
  float peak = NO_PEAK, mass = 0;
  typename Source::Sums sums = {};
  for (i64 done = first; done < length; done += splits * stride) {
    typename Source::Token loaded[AT_ONCE];
    float weight[AT_ONCE], logit[AT_ONCE];
#pragma unroll
    for (int k = 0; k < AT_ONCE; ++k) {
      const i64 at = done + k * crews + crew, token = coming[k];
      const bool listed = at < length && token >= 0, exists = listed && token < args.tokens;
      loaded[k] = source.load(token, at, exists);
      weight[k] = WEIGHTED && exists ? widened(weights[token * args.weights_token_stride]) : exists;
      if (listed && !exists) weight[k] = __int_as_float(0x7fc00000);
      coming[k] = list[min(at + splits * stride, args.list_size - 1)];
    }
    const float old_peak = peak;
#pragma unroll
    for (int k = 0; k < AT_ONCE; ++k) logit[k] = source.dot(loaded[k]) * scale;
    if (cap != 0)
#pragma unroll
      for (float& own : logit) own = cap * tanhf(own / cap);
#pragma unroll
    for (int k = 0; k < AT_ONCE; ++k)
      if (weight[k] != 0) peak = fmaxf(peak, logit[k]);
    const float kept = power_of_two(old_peak - peak);
    mass *= kept;
#pragma unroll
    for (float& sum : sums) sum *= kept;
#pragma unroll
    for (int k = 0; k < AT_ONCE; ++k) {
      const float share = weight[k] == 0 ? 0 : weight[k] * power_of_two(logit[k] - peak);
      mass += share, source.add(loaded[k], weight[k] != 0, share, sums);
    }
  }
  source.restore(sums);

  float* const parts = reinterpret_cast<float*>(shared_memory());
  float* const own = parts + crew * PART_SIZE;
  if (lane() % CREW == 0) own[PEAK] = peak, own[MASS] = mass;
#pragma unroll
  for (int k = 0; k < OWN_SIZE; ++k)
    if (own_dimension(k) < DIMENSIONS) own[SUMS + own_dimension(k)] = sums[k];
  __syncthreads();
  float* const merged = splits > 1 ? args.parts + i64(blockIdx.x) * PART_SIZE : nullptr;
  merge(parts, crews, merged, args.sinks ? args.sinks + head : nullptr, args.output + i64(row) * DIMENSIONS);
}

extern "C" __global__ __launch_bounds__(256) void merge_parts(const __grid_constant__ MergeArgs args) {
  const i64 row = blockIdx.x;
  const float* sink = args.sinks ? args.sinks + blockIdx.x % u32(args.heads) : nullptr;
  merge(args.parts + row * args.splits * PART_SIZE, args.splits, nullptr, sink, args.output + row * DIMENSIONS);
}
