// Types and helpers that device and host code share.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__CUDACC__) || defined(__HIPCC__)
#define HWSAFE_INLINE __host__ __device__ inline __attribute__((always_inline))
#define HWSAFE_UNROLL _Pragma("unroll")
#else
#define HWSAFE_INLINE inline __attribute__((always_inline))
#define HWSAFE_UNROLL
#endif

namespace hwsafe::kernels {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

// Threads in a block: a multiple of every vendor's warp size. No kernel uses warp intrinsics.
inline constexpr int kLanes = 256;

// The widest unit that one instruction moves.
struct alignas(16) Vector {
  uint64_t low, high;
};

// An element's bytes, repeated. Elements are aligned to their size, so the byte that belongs at an
// address depends on that address alone.
using Pattern = Vector;

HWSAFE_INLINE uint64_t pattern_at(const Pattern& pattern, const void* address) {
  const auto phase = reinterpret_cast<std::uintptr_t>(address) % 16;
  return (phase < 8 ? pattern.low : pattern.high) >> (phase % 8 * 8);
}

template <class T>
HWSAFE_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
HWSAFE_INLINE T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
HWSAFE_INLINE T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// A strided vector of int32 or int64.
struct Integers {
  const char* data = nullptr;
  int64_t stride = 0;
  int64_t itemsize = 0;

  HWSAFE_INLINE int64_t operator[](int64_t index) const {
    const char* item = data + index * stride;
    return itemsize == 8 ? *reinterpret_cast<const int64_t*>(item)
                         : *reinterpret_cast<const int32_t*>(item);
  }
};

}  // namespace hwsafe::kernels
