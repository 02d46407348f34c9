#include "kernels/indexing.h"

#include <algorithm>

#include "kernels/row_finders.cuh"
#include "kernels/row_movers.cuh"
#include "launch.cuh"

namespace hwsafe::kernels {
namespace {

// About as many threads as a large device runs at once.
constexpr int64_t kResidentThreads = 1 << 18;
// Searching the later ids costs the square of their number.
constexpr int64_t kMaxSearchedIds = 1024;

// A block takes kLanes >> log_lanes rows at a time, and one tile of `tile` pieces of each.
struct Tiling {
  int64_t pieces;
  int log_lanes;
  int tile;
};

struct Limits {
  int64_t min_lanes = 1;
  int64_t max_blocks = (int64_t{1} << 31) / kLanes;
};

template <class Mover, class Finder>
__global__ void __launch_bounds__(kLanes)
    move_rows(const Tiling tiling, HWSAFE_IN_PLACE Rows rows, HWSAFE_IN_PLACE Finder finder) {
  __shared__ typename Finder::Shared shared;
  finder.prepare(rows, shared);

  const int lanes = 1 << tiling.log_lanes;
  const int lane = threadIdx.x & (lanes - 1);
  const int64_t block_rows = kLanes >> tiling.log_lanes;
  for (int64_t top = blockIdx.x * block_rows; top < rows.dense_rows;
       top += gridDim.x * block_rows) {
    const int64_t index = top + (threadIdx.x >> tiling.log_lanes);
    const bool has_row = index < rows.dense_rows;
    const bool leads = has_row && lane == 0 && blockIdx.y == 0;
    const int64_t row = finder.find(rows, shared, {index, lane, lanes, has_row, leads});
    if (!has_row || (Finder::kToTable && row == kNoRow)) continue;

    char* dense = rows.dense + index * rows.dense_stride;
    char* table = row == kNoRow ? nullptr : rows.table + row * rows.table_stride;
    for (int64_t start = int64_t{blockIdx.y} * tiling.tile; start < tiling.pieces;
         start += int64_t{gridDim.y} * tiling.tile) {
      const Pieces pieces{start + lane, lesser(start + tiling.tile, tiling.pieces), lanes};
      Mover::template move<Finder::kToTable>(rows, Finder::kToTable ? table : dense,
                                             Finder::kToTable ? dense : table, pieces);
    }
  }
}

template <class Mover, class Finder>
void launch_with(const Rows& rows, const Finder& finder, Limits limits, Stream stream) {
  const int64_t pieces = Mover::count_pieces(rows);
  // A small job is bound by latency and wants every thread; a large one, by reads in flight.
  const int64_t depth = pieces * rows.dense_rows > kResidentThreads ? kMaxDepth : 1;
  const int64_t wanted = std::max(ceil_div(pieces, depth), limits.min_lanes);
  int log_lanes = 0;
  while ((1 << log_lanes) < std::min<int64_t>(wanted, kLanes)) ++log_lanes;

  const int64_t tile = depth << log_lanes;
  const int64_t tiles = std::clamp<int64_t>(ceil_div(pieces, tile), 1, 65535);
  const int64_t groups = ceil_div<int64_t>(rows.dense_rows, kLanes >> log_lanes);
  const int64_t blocks = std::max<int64_t>(std::min(groups, limits.max_blocks / tiles), 1);
  launch<move_rows<Mover, Finder>>(stream, dim3(blocks, tiles),
                                   Tiling{pieces, log_lanes, int(tile)}, rows, finder);
}

// The widest power of two, up to a vector, that divides every address a row is moved at.
int widest_unit(const Rows& rows) {
  uint64_t bits = sizeof(Vector) | reinterpret_cast<Address>(rows.table) |
                  reinterpret_cast<Address>(rows.dense) | rows.table_stride | rows.dense_stride |
                  rows.shape.run;
  for (int axis = 0; axis < rows.shape.axes; ++axis) bits |= rows.shape.stride[axis];
  return int(bits & -bits);
}

template <template <class> class Mover, class Finder>
void launch_by_unit(int unit, const Rows& rows, const Finder& finder, Limits limits,
                    Stream stream) {
  switch (unit) {
    case 16:
      return launch_with<Mover<Vector>>(rows, finder, limits, stream);
    case 8:
      return launch_with<Mover<uint64_t>>(rows, finder, limits, stream);
    case 4:
      return launch_with<Mover<uint32_t>>(rows, finder, limits, stream);
    case 2:
      return launch_with<Mover<uint16_t>>(rows, finder, limits, stream);
    default:
      return launch_with<Mover<uint8_t>>(rows, finder, limits, stream);
  }
}

template <class Finder>
void launch_rows(const Rows& rows, const Finder& finder, Limits limits, Stream stream) {
  const int unit = widest_unit(rows);
  if (rows.shape.axes > 0) {
    launch_by_unit<StridedMover>(unit, rows, finder, limits, stream);
  } else if (unit < 8 && rows.row_bytes >= ShiftingMover::kMinRowBytes * unit * 2 &&
             rows.row_bytes / unit * rows.dense_rows > kResidentThreads) {
    limits.min_lanes = std::max<int64_t>(limits.min_lanes, 16);
    launch_with<ShiftingMover>(rows, finder, limits, stream);
  } else {
    launch_by_unit<AlignedMover>(unit, rows, finder, limits, stream);
  }
}

__global__ void __launch_bounds__(kLanes)
    find_last_writers(const Integers ids, const int64_t count, const int64_t table_rows,
                      const LastWriters writers) {
  for (int64_t index = int64_t{blockIdx.x} * kLanes + threadIdx.x; index < count;
       index += int64_t{gridDim.x} * kLanes) {
    if (uint64_t(ids[index]) < uint64_t(table_rows)) writers.insert(ids, index);
  }
}

__global__ void __launch_bounds__(kLanes)
    sum_spans(const Integers counts, const int64_t table_rows, const int64_t span_rows,
              int64_t* ends, int64_t* totals) {
  __shared__ int64_t partial[kLanes];
  const int64_t first = blockIdx.x * span_rows;
  const int64_t end = lesser(first + span_rows, table_rows);
  const int64_t total = scan_repeats(counts, first, end, ends + first, partial);
  if (threadIdx.x == 0) totals[blockIdx.x] = total;
}

}  // namespace

void gather(const Rows& rows, const IdRanges& ranges, Stream stream) {
  if (rows.dense_rows > 0) launch_rows(rows, GatherFinder{ranges}, {}, stream);
}

std::size_t put_scratch_bytes(const Rows& rows) {
  if (rows.dense_rows <= kMaxSearchedIds) return 0;
  std::size_t entries = 1;
  while (entries < 2 * std::size_t(rows.dense_rows)) entries *= 2;
  return entries * sizeof(uint64_t);
}

void put(const Rows& rows, void* scratch, Stream stream) {
  if (rows.dense_rows == 0) return;
  if (!scratch)
    return launch_rows(rows, PutFinder{}, {ceil_div<int64_t>(rows.dense_rows, 16)}, stream);

  const std::size_t bytes = put_scratch_bytes(rows);
  const LastWriters writers{static_cast<unsigned long long*>(scratch), bytes / 8 - 1};
  const int64_t blocks = std::min(ceil_div<int64_t>(rows.dense_rows, kLanes), Limits{}.max_blocks);
  driver::set_bytes(reinterpret_cast<Address>(scratch), 0, bytes, stream);
  launch<find_last_writers>(stream, dim3(blocks), rows.indices, rows.dense_rows, rows.table_rows,
                            writers);
  launch_rows(rows, PutFinder{writers}, {}, stream);
}

std::size_t repeat_scratch_bytes(const Rows& rows) {
  if (rows.table_rows <= RepeatFinder::kMaxSpans) return 0;
  return (RepeatFinder::kMaxSpans + rows.table_rows) * sizeof(int64_t);
}

void repeat(const Rows& rows, void* scratch, Stream stream) {
  RepeatFinder finder{rows.indices, rows.table_rows, 1, nullptr};
  if (scratch) {
    auto* totals = static_cast<int64_t*>(scratch);
    int64_t* ends = totals + RepeatFinder::kMaxSpans;
    const int64_t span_rows =
        std::max<int64_t>(ceil_div<int64_t>(rows.table_rows, RepeatFinder::kMaxSpans), kLanes);
    finder = {
        {static_cast<char*>(scratch), 8, 8}, ceil_div(rows.table_rows, span_rows), span_rows, ends};
    launch<sum_spans>(stream, dim3(finder.spans), rows.indices, rows.table_rows, span_rows, ends,
                      totals);
  }
  // Every block repeats the scan, so there are only enough of them to fill the device.
  launch_rows(rows, finder, {1, 4 * kResidentThreads / kLanes}, stream);
}

}  // namespace hwsafe::kernels
