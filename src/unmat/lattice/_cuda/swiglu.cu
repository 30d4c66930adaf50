// silu(gate) × up, for rows whose halves are the gate and the up projection.
#include "_core/_cuda/rows.cuh"

using Element = ELEMENT;

struct SwigluArgs {
  Element* both;  // [rows, 2 × width]
  Element* y;  // [rows, width]
  i64 width;
  i64 parts;  // blocks to a row
};

extern "C" __global__ void __launch_bounds__(128) swiglu(const __grid_constant__ SwigluArgs args) {
  const i64 row = blockIdx.x / u32(args.parts), first = (blockIdx.x % u32(args.parts) * 128LL + threadIdx.x) * 8;
  if (first >= args.width) return;
  const Row<Element> gates = {args.both + 2 * row * args.width, args.width};
  const Row<Element> ups = {gates.start + args.width, args.width};
  const Eight<Element> gate = gates.read(first, gates.is_plain(first, 8)), up = ups.read(first, ups.is_plain(first, 8));
  float results[8];
#pragma unroll
  for (int k = 0; k < 8; ++k) results[k] = gate[k] / (1 + expf(-gate[k])) * up[k];
  const Row<Element> y = {args.y + row * args.width, args.width};
  y.write<8>(first, results, y.is_plain(first, 8));
}
