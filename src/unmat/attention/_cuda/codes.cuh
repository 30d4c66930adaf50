// The arrangement of an index, as _codec.py gives it. A key is WIDTH bytes, each with the codes of PER_BYTE
// of its SUBVECTORS, lowest bits first. Only real tokens are stored: a token's rank is its place among them.
#include "_core/_cuda/groups.cuh"

constexpr int CENTROIDS = 1 << BITS;
constexpr int CENTROID_SIZE = SUBVECTOR_SIZE + AUGMENTED;
using Centroid = CENTROID;

// The index's int64 counters. Each batch row's count of real tokens follows them.
enum Counter { LENGTH, REJECTED, FINISHED, COUNTS };
