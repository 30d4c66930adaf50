// A key or value of DIMENSIONS, shared by a crew of consecutive lanes, which each load PIECE_SIZE elements at once.
#include "_core/_cuda/groups.cuh"

using Element = ELEMENT;

constexpr int ALL_PIECES = DIMENSIONS / PIECE_SIZE;
constexpr int CREW = ALL_PIECES > 16 ? 32 : ALL_PIECES > 8 ? 16 : ALL_PIECES > 4 ? 8 : ALL_PIECES > 2 ? 4 : ALL_PIECES;
constexpr int OWN_PIECES = (ALL_PIECES + CREW - 1) / CREW, OWN_SIZE = OWN_PIECES * PIECE_SIZE;
constexpr int VECTORS_AT_ONCE = OWN_SIZE * sizeof(Element) <= 16 ? 4 : OWN_SIZE <= 8 ? 2 : 1;

struct VectorsArgs {
  const Element* vectors;
  i64 batch_stride;
  i64 head_stride;
  i64 token_stride;
  i64 column_stride;
};

DEVICE void store(float& to, float x) { to = x; }
DEVICE void store(Half& to, float x) { to = to_half(x); }
DEVICE void store(BFloat16& to, float x) {
  const u32 bits = __float_as_int(x);
  to.bits = x != x ? 0x7fc0 : bits + 0x7fff + (bits >> 16 & 1) >> 16;
}

// The dimension of this lane's k-th element, which may be past the last.
DEVICE int own_dimension(int k) { return (k / PIECE_SIZE * CREW + lane() % CREW) * PIECE_SIZE + k % PIECE_SIZE; }

struct Vector {
  struct alignas(PIECE_SIZE * sizeof(Element)) Piece { Element at[PIECE_SIZE]; };
  Piece pieces[OWN_PIECES];
  DEVICE float operator[](int k) const { return widened(pieces[k / PIECE_SIZE].at[k % PIECE_SIZE]); }
};

// One KV head's.
struct Vectors {
  const Element* start;  // of this lane's first piece
  i64 token_stride, column_stride;

  DEVICE Vectors(const VectorsArgs& args, u32 batch, u32 head)
      : token_stride(args.token_stride), column_stride(PIECE_SIZE > 1 ? 1 : args.column_stride) {
    start = args.vectors + batch * args.batch_stride + head * args.head_stride + own_dimension(0) * column_stride;
  }

  // Gives zeros unless `wanted`.
  DEVICE Vector load(i64 token, bool wanted) const {
    Vector vector = {};
#pragma unroll
    for (int piece = 0; piece < OWN_PIECES; ++piece) {
      const Element* at = start + token * token_stride + piece * CREW * PIECE_SIZE * column_stride;
      if (wanted && own_dimension(piece * PIECE_SIZE) < DIMENSIONS)
        vector.pieces[piece] = *reinterpret_cast<const Vector::Piece*>(at);
    }
    return vector;
  }
};

// The crew's share of a query.
struct Probe {
  float at[OWN_SIZE];

  template <class Number>
  DEVICE Probe(const Number* query, i64 column_stride) {
#pragma unroll
    for (int k = 0; k < OWN_SIZE; ++k)
      at[k] = own_dimension(k) < DIMENSIONS ? widened(query[own_dimension(k) * column_stride]) : 0;
  }

  // The whole warp calls this.
  DEVICE float dot(const Vector& key) const {
    float sum = 0;
#pragma unroll
    for (int k = 0; k < OWN_SIZE; ++k) sum = fmaf(at[k], key[k], sum);
#pragma unroll
    for (int gap = 1; gap < CREW; gap *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, gap);
    return sum;
  }
};
