// Three ways for a thread to move its pieces of one row. A null source stands for the fill.
#pragma once

#include "kernels/indexing.h"

namespace hwsafe::kernels {

// Pieces that a thread loads before it stores any, to keep enough reads in flight.
inline constexpr int kMaxDepth = 4;

// The thread's pieces are first, first + step, ... up to `end`; there are at most kMaxDepth.
struct Pieces {
  int64_t first;
  int64_t end;
  int step;
};

template <class Unit>
__device__ Unit fill_unit(const Pattern& fill, const void* target) {
  if constexpr (sizeof(Unit) == sizeof(Vector)) {
    return fill;
  } else {
    return static_cast<Unit>(pattern_at(fill, target));
  }
}

// Contiguous rows whose addresses and length are multiples of the unit.
template <class Unit>
struct AlignedMover {
  static int64_t count_pieces(const Rows& rows) { return rows.row_bytes / sizeof(Unit); }

  template <bool kToTable>
  static __device__ void move(const Rows& rows, char* target, const char* source, Pieces pieces) {
    auto* to = reinterpret_cast<Unit*>(target);
    const auto* from = reinterpret_cast<const Unit*>(source);
    Unit held[kMaxDepth];
    HWSAFE_UNROLL
    for (int depth = 0; depth < kMaxDepth; ++depth) {
      const int64_t piece = pieces.first + depth * pieces.step;
      if (piece < pieces.end) {
        held[depth] = from ? from[piece] : fill_unit<Unit>(rows.fill, to + piece);
      }
    }
    HWSAFE_UNROLL
    for (int depth = 0; depth < kMaxDepth; ++depth) {
      const int64_t piece = pieces.first + depth * pieces.step;
      if (piece < pieces.end) to[piece] = held[depth];
    }
  }
};

// Contiguous rows at any alignment. Each aligned vector of the target is cut from two aligned
// vectors of the source. Both ends of the row go byte by byte, so nothing outside it is read.
struct ShiftingMover {
  static constexpr int kEdge = 32;
  static constexpr int kMinRowBytes = 4 * kEdge;

  static int64_t count_pieces(const Rows& rows) { return (rows.row_bytes - kEdge) / 16; }

  template <bool kToTable>
  static __device__ void move(const Rows& rows, char* target, const char* source, Pieces pieces) {
    // The body starts 16 to 31 bytes in and ends 16 to 31 bytes early.
    const int head = 16 + (-reinterpret_cast<std::uintptr_t>(target) & 15);
    const int64_t body = (rows.row_bytes - head - 16) / 16;
    const int shift = (reinterpret_cast<std::uintptr_t>(source) + head) & 15;
    const auto* from = reinterpret_cast<const Vector*>(source + head - shift);
    const int64_t end = lesser(pieces.end, body);

    Vector low[kMaxDepth], high[kMaxDepth];
    HWSAFE_UNROLL
    for (int depth = 0; depth < kMaxDepth; ++depth) {
      const int64_t piece = pieces.first + depth * pieces.step;
      if (source && piece < end) {
        low[depth] = from[piece];
        high[depth] = from[piece + 1];
      }
    }
    if (pieces.first < pieces.step) {
      const int64_t tail = head + body * 16;
      for (int edge = pieces.first; edge < head + rows.row_bytes - tail; edge += pieces.step) {
        const int64_t byte = edge < head ? edge : tail + edge - head;
        target[byte] = source ? source[byte] : fill_unit<char>(rows.fill, target + byte);
      }
    }
    HWSAFE_UNROLL
    for (int depth = 0; depth < kMaxDepth; ++depth) {
      const int64_t piece = pieces.first + depth * pieces.step;
      if (piece < end) {
        reinterpret_cast<Vector*>(target + head)[piece] =
            source ? cut(low[depth], high[depth], shift) : rows.fill;
      }
    }
  }

 private:
  // Bytes [shift, shift + 16) of the 32 in `low` and `high`.
  static __device__ Vector cut(Vector low, Vector high, int shift) {
    const bool far = shift >= 8;
    const uint64_t a = far ? low.high : low.low;
    const uint64_t b = far ? high.low : low.high;
    const uint64_t c = far ? high.high : high.low;
    const int bits = shift % 8 * 8;
    // Two shifts, because one of 64 bits would be undefined.
    return {a >> bits | b << 1 << (63 - bits), b >> bits | c << 1 << (63 - bits)};
  }
};

// Table rows that are not contiguous.
template <class Unit>
struct StridedMover {
  static int64_t count_pieces(const Rows& rows) { return rows.row_bytes / sizeof(Unit); }

  template <bool kToTable>
  static __device__ void move(const Rows& rows, char* target, const char* source, Pieces pieces) {
    for (int64_t piece = pieces.first; piece < pieces.end; piece += pieces.step) {
      const int64_t dense = piece * sizeof(Unit);
      const int64_t table = rows.shape.offset_of(dense);
      auto* to = reinterpret_cast<Unit*>(target + (kToTable ? table : dense));
      *to = source ? *reinterpret_cast<const Unit*>(source + (kToTable ? dense : table))
                   : fill_unit<Unit>(rows.fill, to);
    }
  }
};

}  // namespace hwsafe::kernels
