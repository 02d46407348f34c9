#include "kernels/indexing.h"

#include <algorithm>
#include <atomic>

#include "host/parallel.h"
#include "kernels/pages.h"

namespace hwsafe::kernels {
namespace {

// Reading an id and finding its row costs about as much as copying this many bytes.
constexpr int64_t kBytesPerLookup = 32;

int64_t cost(const Rows& rows) { return rows.dense_rows * (rows.row_bytes + kBytesPerLookup); }

// A call to memcpy costs more than a short run does.
HWSAFE_INLINE void copy(char* target, const char* source, int64_t bytes) {
  switch (bytes) {
    case 0:
      return;
    case 1:
      return void(std::memcpy(target, source, 1));
    case 2:
      return void(std::memcpy(target, source, 2));
    case 4:
      return void(std::memcpy(target, source, 4));
    case 8:
      return void(std::memcpy(target, source, 8));
    case 16:
      return void(std::memcpy(target, source, 16));
    default:
      return void(std::memcpy(target, source, bytes));
  }
}

template <bool kToTable>
HWSAFE_INLINE void move_row(const Rows& rows, int64_t index, int64_t row) {
  char* dense = rows.dense + index * rows.dense_stride;
  if (row == kNoRow) {
    const auto address = reinterpret_cast<Address>(dense);
    return fill_share({address, uint64_t(rows.row_bytes), rows.fill.low, rows.fill.high}, 0, 1);
  }
  char* table = rows.table + row * rows.table_stride;
  const auto move_run = [&](char* in_table, char* in_dense) {
    copy(kToTable ? in_table : in_dense, kToTable ? in_dense : in_table, rows.shape.run);
  };
  if (rows.shape.axes == 0) return move_run(table, dense);
  // The innermost axis is walked, which keeps divisions out of the loop over runs.
  for (int64_t byte = 0; byte < rows.row_bytes;) {
    char* line = table + rows.shape.offset_of(byte);
    for (int64_t run = 0; run < rows.shape.size[0]; ++run, byte += rows.shape.run) {
      move_run(line + run * rows.shape.stride[0], dense + byte);
    }
  }
}

void count_misses(const Rows& rows, int64_t misses) {
  if (rows.misses && misses) __atomic_fetch_add(rows.misses, misses, __ATOMIC_RELAXED);
}

}  // namespace

void gather(const Rows& shared_rows, const IdRanges& ranges, Stream) {
  host::parallel_for(shared_rows.dense_rows, cost(shared_rows), [&](int64_t first, int64_t end) {
    const Rows rows = shared_rows;  // A copy that stores through char* cannot alias.
    int64_t misses = 0;
    for (int64_t index = first; index < end; ++index) {
      const int64_t row = ranges.row_of(rows.indices[index]);
      misses += row == kNoRow;
      move_row<false>(rows, index, row);
    }
    count_misses(rows, misses);
  });
}

std::size_t put_scratch_bytes(const Rows&) { return 0; }

// Each table row belongs to one thread, which writes in order, so the last writer wins.
void put(const Rows& rows, void*, Stream) {
  // Every thread reads every id, so short rows gain nothing from more of them.
  const int64_t bytes = rows.row_bytes < 4 * kBytesPerLookup ? 0 : cost(rows);
  host::on_each_thread(bytes, [&](int worker, int workers) {
    int64_t misses = 0;
    for (int64_t index = 0; index < rows.dense_rows; ++index) {
      const int64_t id = rows.indices[index];
      if (uint64_t(id) >= uint64_t(rows.table_rows)) {
        ++misses;
      } else if (workers == 1 || id % workers == worker) {
        move_row<true>(rows, index, id);
      }
    }
    if (worker == 0) count_misses(rows, misses);
  });
}

std::size_t repeat_scratch_bytes(const Rows&) { return 0; }

void repeat(const Rows& rows, void*, Stream) {
  host::on_each_thread(cost(rows), [&](int worker, int workers) {
    int64_t index = rows.dense_rows * worker / workers;
    const int64_t end = rows.dense_rows * (worker + 1) / workers;
    int64_t total = 0;
    for (int64_t row = 0; row < rows.table_rows; ++row) {
      total = add_repeats(total, rows.indices[row]);
      for (; index < std::min(total, end); ++index) move_row<false>(rows, index, row);
    }
    for (; index < end; ++index) move_row<false>(rows, index, kNoRow);
    if (worker == 0) count_misses(rows, repeat_misses(total, rows.dense_rows));
  });
}

}  // namespace hwsafe::kernels
