// Three ways for a thread to move its pieces of one row. A null source stands for the fill.
#pragma once

#include "kernels/indexing.h"

namespace hwsafe::kernels {

// The thread's pieces are first, first + step, ... up to `end`. There are at most kDepth, and it
// loads them all before it stores any, to keep enough reads in flight.
struct Pieces {
  int64_t first;
  int64_t end;
  int step;
};

__device__ inline void count_misses(int64_t* counter, int64_t misses) {
  if (counter) atomicAdd(reinterpret_cast<unsigned long long*>(counter), misses);
}

template <class Unit>
__device__ Unit fill_unit(const Pattern& fill, const void* target) {
  if constexpr (sizeof(Unit) == sizeof(Vector)) {
    return fill;
  } else {
    return static_cast<Unit>(pattern_at(fill, target));
  }
}

template <class Unit, int kDepth, class Index>
__device__ void copy_aligned(char* target, const char* source, Index first, Index end, int step) {
  auto* to = reinterpret_cast<Unit*>(target) + first;
  const auto* from = reinterpret_cast<const Unit*>(source) + first;
  Unit held[kDepth];
  HWSAFE_UNROLL
  for (int depth = 0; depth < kDepth; ++depth) {
    if (first + depth * step < end) held[depth] = from[depth * step];
  }
  HWSAFE_UNROLL
  for (int depth = 0; depth < kDepth; ++depth) {
    if (first + depth * step < end) to[depth * step] = held[depth];
  }
}

template <class Unit, int kDepth, class Index>
__device__ void move_aligned(char* target, const char* source, const Pattern& fill, Index first,
                             Index end, int step) {
  if (source) return copy_aligned<Unit, kDepth>(target, source, first, end, step);
  HWSAFE_UNROLL
  for (int depth = 0; depth < kDepth; ++depth) {
    Unit* to = reinterpret_cast<Unit*>(target) + first + depth * step;
    if (first + depth * step < end) *to = fill_unit<Unit>(fill, to);
  }
}

// Contiguous rows whose addresses and length are multiples of the unit.
template <class Unit>
struct AlignedMover {
  static int64_t count_pieces(const Sides& rows) { return rows.row_bytes / sizeof(Unit); }

  template <bool kToTable, int kDepth>
  __device__ void move(const Sides& rows, char* target, const char* source, Pieces pieces) const {
    move_aligned<Unit, kDepth>(target, source, rows.fill, pieces.first, pieces.end, pieces.step);
  }
};

// Contiguous rows at any alignment. Each aligned vector of the target is cut from two aligned
// vectors of the source. Both ends of the row go byte by byte, so nothing outside it is read.
struct ShiftingMover {
  static constexpr int kEdge = 32;
  static constexpr int kMinRowBytes = 4 * kEdge;
  static constexpr int kMinLanes = 16;

  static int64_t count_pieces(const Sides& rows) { return (rows.row_bytes - kEdge) / 16; }

  template <bool kToTable, int kDepth>
  __device__ void move(const Sides& rows, char* target, const char* source, Pieces pieces) const {
    // The body starts 16 to 31 bytes in and ends 16 to 31 bytes early.
    const int head = 16 + (-reinterpret_cast<std::uintptr_t>(target) & 15);
    const int64_t body = (rows.row_bytes - head - 16) / 16;
    const int shift = (reinterpret_cast<std::uintptr_t>(source) + head) & 15;
    const auto* from = reinterpret_cast<const Vector*>(source + head - shift);
    const int64_t end = lesser(pieces.end, body);

    Vector low[kDepth], high[kDepth];
    HWSAFE_UNROLL
    for (int depth = 0; depth < kDepth; ++depth) {
      const int64_t piece = pieces.first + depth * pieces.step;
      if (source && piece < end) {
        low[depth] = from[piece];
        high[depth] = from[piece + 1];
      }
    }
    if (pieces.first < kMinLanes)
      move_edges(rows, target, source, head, head + body * 16, pieces.first);
    HWSAFE_UNROLL
    for (int depth = 0; depth < kDepth; ++depth) {
      const int64_t piece = pieces.first + depth * pieces.step;
      if (piece < end) {
        reinterpret_cast<Vector*>(target + head)[piece] =
            source ? cut(low[depth], high[depth], shift) : rows.fill;
      }
    }
  }

 private:
  static __device__ void move_edges(const Sides& rows, char* target, const char* source, int head,
                                    int64_t tail, int lane) {
    const int64_t bytes[] = {lane, lane + 16, tail + lane, tail + lane + 16};
    const bool inside[] = {true, bytes[1] < head, true, bytes[3] < rows.row_bytes};
    char held[4];
    HWSAFE_UNROLL
    for (int edge = 0; edge < 4; ++edge) {
      if (!inside[edge]) continue;
      held[edge] = source ? source[bytes[edge]] : fill_unit<char>(rows.fill, target + bytes[edge]);
    }
    HWSAFE_UNROLL
    for (int edge = 0; edge < 4; ++edge) {
      if (inside[edge]) target[bytes[edge]] = held[edge];
    }
  }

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
  RowShape shape;

  static int64_t count_pieces(const Sides& rows) { return rows.row_bytes / sizeof(Unit); }

  template <bool kToTable, int kDepth>
  __device__ void move(const Sides& rows, char* target, const char* source, Pieces pieces) const {
    for (int64_t piece = pieces.first; piece < pieces.end; piece += pieces.step) {
      const int64_t dense = piece * sizeof(Unit);
      const int64_t table = shape.offset_of(dense);
      auto* to = reinterpret_cast<Unit*>(target + (kToTable ? table : dense));
      *to = source ? *reinterpret_cast<const Unit*>(source + (kToTable ? dense : table))
                   : fill_unit<Unit>(rows.fill, to);
    }
  }
};

}  // namespace hwsafe::kernels
