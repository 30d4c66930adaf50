#include "_runtime/ptx/common.cuh"

// Hands out arrays from shared memory while they fit, and from global memory otherwise.
// Each takes its size rounded up to 16 bytes. Ask for the busiest arrays first.
struct Arena {
  char* shared;
  i64 shared_left;
  char* global;

  template <class T>
  DEVICE T* take(i64 count) {
    const i64 bytes = (count * i64(sizeof(T)) + 15) / 16 * 16;
    char* start = global;
    if (bytes <= shared_left) {
      start = shared;
      shared += bytes;
      shared_left -= bytes;
    } else {
      global += bytes;
    }
    return reinterpret_cast<T*>(start);
  }
};
