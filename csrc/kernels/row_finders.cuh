// For each operation, which table row a dense row is paired with.
//
// Every thread of a block calls `prepare` once and `find` once a turn, so both may use barriers.
#pragma once

#include "kernels/row_movers.cuh"

namespace hwsafe::kernels {

// A thread's place: `lanes` consecutive threads share the dense row `index`.
struct Seat {
  int64_t index;
  int lane;
  int lanes;
  bool has_row;  // False past the last row.
  bool leads;    // True for one thread of the whole grid for each row.
};

struct GatherFinder {
  static constexpr bool kToTable = false;
  struct Shared {};

  IdRanges ranges;

  __device__ void prepare(const Sides&, Shared&) const {}

  __device__ int64_t find(const Sides& rows, Shared&, Seat seat) const {
    if (!seat.has_row) return kNoRow;
    const int64_t row = ranges.row_of(rows.indices[seat.index]);
    if (row == kNoRow && seat.leads) count_misses(rows.misses, 1);
    return row;
  }
};

// An open-addressed set of ids. An entry is one more than the last index that has its id.
struct LastWriters {
  unsigned long long* entries;
  uint64_t mask;

  __device__ void insert(const Integers& ids, int64_t index) const {
    const int64_t id = ids[index];
    for (uint64_t slot = hash(id);; slot = (slot + 1) & mask) {
      const auto found = atomicCAS(entries + slot, 0ULL, index + 1ULL);
      if (found == 0) return;
      if (ids[found - 1] == id) {
        atomicMax(entries + slot, index + 1ULL);
        return;
      }
    }
  }

  __device__ int64_t last(const Integers& ids, int64_t id) const {
    uint64_t slot = hash(id);
    while (ids[entries[slot] - 1] != id) slot = (slot + 1) & mask;
    return entries[slot] - 1;
  }

 private:
  __device__ uint64_t hash(int64_t id) const {
    const uint64_t mixed = uint64_t(id) * 0x9E3779B97F4A7C15;
    return (mixed ^ mixed >> 32) & mask;
  }
};

// Only the last row with a given id is written, so no two threads write one byte. Without
// `writers`, the lanes of each row search the later ids themselves, which saves two launches.
struct PutFinder {
  static constexpr bool kToTable = true;
  struct Shared {
    bool superseded[kLanes];
  };

  LastWriters writers;

  __device__ void prepare(const Sides&, Shared&) const {}

  __device__ int64_t find(const Sides& rows, Shared& shared, Seat seat) const {
    const int64_t id = seat.has_row ? rows.indices[seat.index] : kNoRow;
    const bool valid = uint64_t(id) < uint64_t(rows.table_rows);
    if (!valid && seat.leads) count_misses(rows.misses, 1);
    if (writers.entries) {
      return valid && writers.last(rows.indices, id) == seat.index ? id : kNoRow;
    }
    bool seen_later = false;
    for (int64_t later = seat.index + 1 + seat.lane; later < rows.dense_rows; later += seat.lanes) {
      seen_later |= rows.indices[later] == id;
    }
    shared.superseded[threadIdx.x] = seen_later;
    __syncthreads();
    for (int half = seat.lanes / 2; half > 0; half /= 2) {
      if (seat.lane < half) shared.superseded[threadIdx.x] |= shared.superseded[threadIdx.x + half];
      __syncthreads();
    }
    const bool superseded = shared.superseded[threadIdx.x - seat.lane];
    __syncthreads();
    return valid && !superseded ? id : kNoRow;
  }
};

// Writes the running sums of counts[first, end) to ends[0, end - first), and returns the total.
__device__ inline int64_t scan_repeats(const Integers& counts, int64_t first, int64_t end,
                                       int64_t* ends, int64_t (&partial)[kLanes]) {
  const int lane = threadIdx.x;
  const int64_t share = ceil_div<int64_t>(end - first, kLanes);
  const int64_t from = lesser(first + lane * share, end);
  const int64_t to = lesser(from + share, end);
  int64_t sum = 0;
  for (int64_t index = from; index < to; ++index) sum = add_repeats(sum, counts[index]);
  partial[lane] = sum;
  __syncthreads();
  for (int distance = 1; distance < kLanes; distance *= 2) {
    if (lane >= distance) sum = add_repeats(sum, partial[lane - distance]);
    __syncthreads();
    partial[lane] = sum;
    __syncthreads();
  }
  sum = lane ? partial[lane - 1] : 0;
  for (int64_t index = from; index < to; ++index) {
    ends[index - first] = sum = add_repeats(sum, counts[index]);
  }
  __syncthreads();
  return partial[kLanes - 1];
}

// The table's rows are cut into spans, whose totals each block sums for itself. A short table has
// spans of one row and needs no earlier launch; a long one has its sums within spans in `ends`.
struct RepeatFinder {
  static constexpr bool kToTable = false;
  static constexpr int kMaxSpans = 1024;
  struct Shared {
    int64_t partial[kLanes];
    int64_t span_ends[kMaxSpans];
  };

  Integers span_totals;
  int64_t spans;
  int64_t span_rows;
  const int64_t* ends;

  __device__ void prepare(const Sides& rows, Shared& shared) const {
    const int64_t total = scan_repeats(span_totals, 0, spans, shared.span_ends, shared.partial);
    if (blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) {
      count_misses(rows.misses, repeat_misses(total, rows.dense_rows));
    }
  }

  __device__ int64_t find(const Sides& rows, Shared& shared, Seat seat) const {
    const int64_t span = first_above(shared.span_ends, spans, seat.index);
    if (span == spans) return kNoRow;
    if (!ends) return span;
    const int64_t first = span * span_rows;
    const int64_t within = seat.index - (span ? shared.span_ends[span - 1] : 0);
    return first + first_above(ends + first, lesser(span_rows, rows.table_rows - first), within);
  }

 private:
  static __device__ int64_t first_above(const int64_t* sorted, int64_t count, int64_t value) {
    int64_t low = 0;
    while (low < count) {
      const int64_t middle = (low + count) / 2;
      if (sorted[middle] > value) {
        count = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }
};

}  // namespace hwsafe::kernels
