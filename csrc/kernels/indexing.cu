#include "kernels/indexing.h"

#include <algorithm>

#include "kernels/row_finders.cuh"
#include "kernels/row_movers.cuh"
#include "kernels/small_gather.cuh"
#include "launch.cuh"

namespace hwsafe::kernels {
namespace {

// About as many threads as a large device runs at once.
constexpr int64_t kResidentThreads = 1 << 18;
// Searching the later ids costs the square of their number.
constexpr int64_t kMaxSearchedIds = 1024;

// A block takes kLanes >> log_lanes rows at a time, and one tile of the pieces of each.
struct Tiling {
  int64_t pieces;
  int log_lanes;
};

constexpr int64_t kMaxBlocks = (int64_t{1} << 31) / kLanes;
constexpr int64_t kMaxTiles = 65535;
constexpr int kDeep = 4;
constexpr int64_t kLargeJobPieces = kDeep * kResidentThreads;

// What an operation asks of the tiling.
struct Wishes {
  int64_t min_lanes = 1;
  int64_t max_lanes = kLanes;
  int64_t max_blocks = kMaxBlocks;
  bool deep = false;
};

template <int kDepth, class Mover, class Finder>
__global__ void __launch_bounds__(kLanes)
    move_rows(const Tiling tiling, HWSAFE_IN_PLACE Sides rows, HWSAFE_IN_PLACE Finder finder,
              HWSAFE_IN_PLACE Mover mover) {
  __shared__ typename Finder::Shared shared;
  finder.prepare(rows, shared);

  const int lanes = 1 << tiling.log_lanes;
  const int lane = threadIdx.x & (lanes - 1);
  const unsigned block_rows = kLanes >> tiling.log_lanes;
  int64_t top = blockIdx.x * block_rows;
  do {
    const int64_t index = top + (threadIdx.x >> tiling.log_lanes);
    const bool has_row = index < rows.dense_rows;
    const bool leads = has_row && lane == 0 && blockIdx.y == 0;
    const int64_t row = finder.find(rows, shared, {index, lane, lanes, has_row, leads});
    if (!has_row || (Finder::kToTable && row == kNoRow)) continue;

    char* dense = rows.dense + index * rows.dense_stride;
    char* table = row == kNoRow ? nullptr : rows.table + row * rows.table_stride;
    int64_t start = blockIdx.y * lanes * kDepth;
    do {
      const Pieces pieces{start + lane, lesser(start + lanes * kDepth, tiling.pieces), lanes};
      mover.template move<Finder::kToTable, kDepth>(rows, Finder::kToTable ? table : dense,
                                                    Finder::kToTable ? dense : table, pieces);
    } while ((start += gridDim.y * lanes * kDepth) < tiling.pieces);
  } while ((top += gridDim.x * block_rows) < rows.dense_rows);
}

template <class Mover, class Finder>
void launch_with(const Sides& rows, const Finder& finder, const Mover& mover, Wishes wishes,
                 Stream stream) {
  const int64_t pieces = Mover::count_pieces(rows);
  // A small job is bound by latency and wants every thread; a large one, by reads in flight.
  const bool deep = wishes.deep || pieces * rows.dense_rows > kResidentThreads;
  const int64_t depth = deep ? kDeep : 1;
  const int64_t wanted =
      std::max(std::min(ceil_div(pieces, depth), wishes.max_lanes), wishes.min_lanes);
  Tiling tiling{pieces, 0};
  while ((1 << tiling.log_lanes) < wanted) ++tiling.log_lanes;

  const int64_t tiles = std::max<int64_t>(ceil_div(pieces, depth << tiling.log_lanes), 1);
  const int64_t groups = ceil_div<int64_t>(rows.dense_rows, kLanes >> tiling.log_lanes);
  dim3 grid(1, std::min(tiles, kMaxTiles));
  grid.x = std::max<int64_t>(std::min(groups, wishes.max_blocks / grid.y), 1);
  if (deep)
    return launch<move_rows<kDeep, Mover, Finder>>(stream, grid, tiling, rows, finder, mover);
  launch<move_rows<1, Mover, Finder>>(stream, grid, tiling, rows, finder, mover);
}

// The widest power of two, up to a vector, that divides every address a row is moved at.
int widest_unit(const Rows& rows) {
  uint64_t bits = sizeof(Vector) | reinterpret_cast<Address>(rows.table) |
                  reinterpret_cast<Address>(rows.dense) | rows.table_stride | rows.dense_stride |
                  rows.shape.run;
  for (int axis = 0; axis < rows.shape.axes; ++axis) bits |= rows.shape.stride[axis];
  return int(bits & -bits);
}

// Calls `with` on a value of the type that is `unit` bytes wide.
template <class With>
void by_unit(int unit, With with) {
  if (unit == 16) return with(Vector{});
  if (unit == 8) return with(uint64_t{});
  if (unit == 4) return with(uint32_t{});
  return unit == 2 ? with(uint16_t{}) : with(uint8_t{});
}

template <class Finder>
void launch_rows(const Rows& rows, const Finder& finder, Wishes wishes, Stream stream) {
  const int unit = widest_unit(rows);
  if (rows.shape.axes == 0 && unit < 8 && rows.row_bytes >= ShiftingMover::kMinRowBytes * unit &&
      rows.row_bytes / unit * rows.dense_rows > kLargeJobPieces) {
    wishes.min_lanes = std::max<int64_t>(wishes.min_lanes, ShiftingMover::kMinLanes);
    return launch_with(rows, finder, ShiftingMover{}, wishes, stream);
  }
  by_unit(unit, [&](auto piece) {
    using Unit = decltype(piece);
    if (rows.shape.axes == 0)
      return launch_with(rows, finder, AlignedMover<Unit>{}, wishes, stream);
    launch_with(rows, finder, StridedMover<Unit>{rows.shape}, wishes, stream);
  });
}

bool try_small_gather(const Rows& rows, const IdRanges& ranges, Stream stream) {
  const int unit = widest_unit(rows);
  const int64_t bytes = rows.row_bytes, pieces = bytes / unit;
  const bool contiguous = rows.shape.axes == 0 && rows.table_stride == bytes &&
                          (rows.dense_stride == bytes || rows.dense_rows == 1) &&
                          rows.indices.stride == rows.indices.itemsize;
  // Blocks start at a limited rate, so many short rows are better off sharing them. Both limits are
  // where the two kernels' times cross on an H100.
  const bool fills_blocks = rows.dense_rows <= 512 + 16 * pieces;
  const bool small = pieces * rows.dense_rows <= (unit < 8 ? 2 : 1) * kLargeJobPieces;
  if (!contiguous || !fills_blocks || !small || pieces == 0 || ranges.count > 2) return false;
  const auto range = [&](int index) {
    return index < ranges.count ? ranges.ranges[index] : IdRange{};
  };
  const SmallGather job{rows.table + range(0).first_row * bytes,
                        rows.indices.data,
                        rows.dense,
                        range(0).first_id,
                        range(0).length,
                        uint32_t(pieces),
                        uint32_t(bytes),
                        rows.table,
                        range(1),
                        rows.misses,
                        rows.fill};
  by_unit(unit, [&](auto piece) {
    using Unit = decltype(piece);
    const dim3 grid(rows.dense_rows, ceil_div<int64_t>(pieces, kLanes * kSmallDepth<Unit>));
    if (rows.indices.itemsize == 4) return launch<gather_small<Unit, int32_t>>(stream, grid, job);
    launch<gather_small<Unit, int64_t>>(stream, grid, job);
  });
  return true;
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
  if (rows.dense_rows == 0 || try_small_gather(rows, ranges, stream)) return;
  Wishes wishes;
  // Where ids must repeat, narrow tiles keep a column of the whole table in cache between uses.
  if (rows.row_bytes > 8192 && rows.dense_rows > rows.table_rows) wishes.max_lanes = 32;
  launch_rows(rows, GatherFinder{ranges}, wishes, stream);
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
  const int64_t blocks = std::min(ceil_div<int64_t>(rows.dense_rows, kLanes), kMaxBlocks);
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
  Wishes wishes;
  wishes.max_blocks = 4 * kResidentThreads / kLanes;
  wishes.deep = finder.spans > kLanes;
  launch_rows(rows, finder, wishes, stream);
}

}  // namespace hwsafe::kernels
