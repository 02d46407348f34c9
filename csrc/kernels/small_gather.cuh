// The gather of a decode step: few ids, and everything contiguous.
//
// Such a job runs each instruction once, from cold caches, so its time follows the length of the
// code and the number of cache lines of arguments that it touches. Here an id in the first range
// needs only the first 48 bytes of them, and a row has blocks of its own.
#pragma once

#include "kernels/row_movers.cuh"
#include "launch.cuh"

namespace hwsafe::kernels {

struct SmallGather {
  const char* first_rows;  // The table from the first range's first row on.
  const char* ids;
  char* out;
  int64_t first_id;
  uint64_t first_length;
  uint32_t pieces;
  uint32_t row_bytes;

  const char* table;
  IdRange second;
  int64_t* misses;
  Pattern fill;
};

template <class Unit>
inline constexpr int kSmallDepth = sizeof(Unit) < 8 ? 4 : 1;

template <class Unit, class Id>
__global__ void __launch_bounds__(kLanes) gather_small(HWSAFE_IN_PLACE SmallGather job) {
  constexpr int kDepth = kSmallDepth<Unit>;
  const int64_t id = reinterpret_cast<const Id*>(job.ids)[blockIdx.x];
  const uint32_t first = blockIdx.y * (kLanes * kDepth) + threadIdx.x;
  char* target = job.out + uint64_t{blockIdx.x} * job.row_bytes;

  // Another id moves no piece here. A branch would have the compiler put this path last.
  const uint64_t offset = uint64_t(id) - uint64_t(job.first_id);
  const uint32_t pieces = offset < job.first_length ? job.pieces : 0;
  const char* source = job.first_rows + offset * job.row_bytes;
  copy_aligned<Unit, kDepth>(target, source, first, pieces, kLanes);
  if (pieces) return;

  const int64_t row = job.second.row_of(id);
  source = row == kNoRow ? nullptr : job.table + row * job.row_bytes;
  move_aligned<Unit, kDepth>(target, source, job.fill, first, job.pieces, kLanes);
  if (!source && first == 0) count_misses(job.misses, 1);
}

}  // namespace hwsafe::kernels
