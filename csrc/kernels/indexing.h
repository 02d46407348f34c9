// Gather, put and repeat: each moves rows between a table and a dense array.
#pragma once

#include <cstddef>

#include "core/driver.h"
#include "kernels/portable.h"

namespace hwsafe::kernels {

inline constexpr int kMaxRanges = 16;
inline constexpr int kMaxRowAxes = 8;
inline constexpr int64_t kNoRow = -1;

struct IdRange {
  int64_t first_id;
  uint64_t length;
  int64_t first_row;

  HWSAFE_INLINE int64_t row_of(int64_t id) const {
    // Unsigned, so that ids at either extreme fail the one comparison without overflow.
    const uint64_t offset = uint64_t(id) - uint64_t(first_id);
    return offset < length ? first_row + int64_t(offset) : kNoRow;
  }
};

// They are disjoint, so at most one has a row for an id.
struct IdRanges {
  int64_t count;
  IdRange ranges[kMaxRanges];

  HWSAFE_INLINE int64_t row_of(int64_t id) const {
    int64_t row = kNoRow;
    for (int index = 0; index < count; ++index) row = greater(row, ranges[index].row_of(id));
    return row;
  }
};

// Where the bytes of a table row lie: runs of `run` bytes, repeated along axes, innermost first.
struct RowShape {
  int64_t run;
  int64_t axes;
  int64_t size[kMaxRowAxes];
  int64_t stride[kMaxRowAxes];

  HWSAFE_INLINE int64_t offset_of(int64_t byte) const {
    int64_t offset = byte % run;
    int64_t index = byte / run;
    for (int axis = 0; axis < axes; ++axis) {
      offset += index % size[axis] * stride[axis];
      index /= size[axis];
    }
    return offset;
  }
};

// Strides are in bytes. Dense rows are contiguous; the two sides do not overlap.
struct Sides {
  char* table;
  int64_t table_stride;
  int64_t table_rows;
  char* dense;
  int64_t dense_stride;
  int64_t dense_rows;
  int64_t row_bytes;
  int64_t* misses;  // Optional.
  Pattern fill;
  Integers indices;  // Ids, one for each dense row; or repeats, one for each table row.
};

struct Rows : Sides {
  RowShape shape;
};

// Sums of repeats stop here, so that no count can overflow them.
inline constexpr int64_t kRepeatLimit = int64_t{1} << 61;

HWSAFE_INLINE int64_t add_repeats(int64_t total, int64_t count) {
  return lesser(total + lesser(greater<int64_t>(count, 0), kRepeatLimit), kRepeatLimit);
}

// The rows that a repeat has to drop or fill.
HWSAFE_INLINE int64_t repeat_misses(int64_t total, int64_t output_rows) {
  return total > output_rows ? total - output_rows : output_rows - total;
}

void gather(const Rows& rows, const IdRanges& ranges, Stream stream);

// Of several rows with one id, the last is written. `scratch` is uninitialised device memory.
std::size_t put_scratch_bytes(const Rows& rows);
void put(const Rows& rows, void* scratch, Stream stream);

std::size_t repeat_scratch_bytes(const Rows& rows);
void repeat(const Rows& rows, void* scratch, Stream stream);

}  // namespace hwsafe::kernels
