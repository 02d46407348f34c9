#include "kernels/backup.h"

#include <algorithm>

#include "kernels/pages.h"
#include "launch.cuh"

namespace hwsafe::kernels {
namespace {

__device__ Vector fingerprint_key[kKeyBytes / sizeof(Vector)];

// The threads of a block, as the Team of codec.h.
struct BlockTeam {
  static constexpr int kGroups = 16;
  Vector* partial;  // Shared, of kLanes + kGroups.

  template <class Visit>
  __device__ void each(int count, Visit visit) {
#pragma unroll 4
    for (int index = threadIdx.x; index < count; index += kLanes) visit(index);
    __syncthreads();
  }

  template <class Term>
  __device__ Vector sum(int count, Term term) {
    partial[threadIdx.x] = add_up(threadIdx.x, count, kLanes, term);
    __syncthreads();
    each(kGroups, [&](int group) {
      partial[kLanes + group] = add_up(group, kLanes, kGroups, [&](int i) { return partial[i]; });
    });
    return add_up(0, kGroups, 1, [&](int group) { return partial[kLanes + group]; });
  }

  __device__ void add(uint32_t& counter, uint32_t value) { atomicAdd(&counter, value); }
  __device__ void lower(uint32_t& least, uint32_t value) { atomicMin(&least, value); }
  __device__ Vector load_once(const Vector* source) { return load_streaming(source); }

 private:
  template <class Term>
  static __device__ Vector add_up(int first, int end, int step, Term term) {
    Vector total{};
#pragma unroll 4
    for (int index = first; index < end; index += step) {
      const Vector next = term(index);
      total.low += next.low;
      total.high += next.high;
    }
    return total;
  }
};

template <class Step>
__global__ void __launch_bounds__(kLanes) for_each_page(const PageTable table, const Step step) {
  __shared__ Page page;
  __shared__ Vector partial[kLanes + BlockTeam::kGroups];
  __shared__ typename Step::Scratch scratch;
  BlockTeam team{partial};
  for (int64_t index = blockIdx.x; index < table.count; index += gridDim.x) {
    Page& row = table.pages[index];
    copy_vectors(team, reinterpret_cast<Vector*>(&page), reinterpret_cast<Vector*>(&row),
                 sizeof(Page) / sizeof(Vector));
    step(team, scratch, page, row, fingerprint_key, table.flags);
    __syncthreads();
  }
}

template <class Step>
void launch_pages(PageTable table, Step step, int64_t max_blocks, Stream stream) {
  if (table.count == 0) return;
  launch<for_each_page<Step>>(stream, dim3(std::min(table.count, max_blocks)), table, step);
}

// Enough to keep the bus busy, and few enough to leave room for a scrub beside the transfer.
constexpr int64_t kTransferBlocks = 256;

__global__ void __launch_bounds__(kLanes) set_key(const Vector* key) {
  for (unsigned index = threadIdx.x; index < kKeyBytes / sizeof(Vector); index += kLanes) {
    fingerprint_key[index] = key[index];
  }
}

// Runs travel as kernel arguments, so a scrub needs no memory of its own.
struct FillBatch {
  static constexpr std::size_t kCapacity = 120;
  FillRun runs[kCapacity];
};

__global__ void __launch_bounds__(kLanes) fill_runs(HWSAFE_IN_PLACE FillBatch batch) {
  fill_share(batch.runs[blockIdx.y], blockIdx.x * kLanes + threadIdx.x, gridDim.x * kLanes);
}

}  // namespace

void prepare_backups(const void* pinned_key, Stream stream) {
  load<for_each_page<SurveyStep>>(stream.device);
  load<for_each_page<SaveStep>>(stream.device);
  load<for_each_page<RestoreStep>>(stream.device);
  load<fill_runs>(stream.device);
  launch<set_key>(stream, dim3(1), static_cast<const Vector*>(pinned_key));
}

void survey(PageTable table, bool allow_packing, Stream stream) {
  launch_pages(table, SurveyStep{allow_packing}, 1 << 22, stream);
}

void save(PageTable table, Address extent, Stream stream) {
  launch_pages(table, SaveStep{extent}, kTransferBlocks, stream);
}

void restore(PageTable table, Address extent, Stream stream) {
  launch_pages(table, RestoreStep{extent}, kTransferBlocks, stream);
}

void fill(const FillRun* runs, std::size_t count, Stream stream) {
  FillBatch batch{};
  std::size_t batched = 0;
  uint64_t longest = 0;
  for (const FillRun* run = runs; run != runs + count; ++run) {
    if (run->bytes >= 1 << 20 && is_one_byte(*run)) {
      driver::set_bytes(run->address, uint8_t(run->pattern_low), run->bytes, stream);
    } else {
      batch.runs[batched++] = *run;
      longest = std::max(longest, run->bytes);
    }
    if (batched == FillBatch::kCapacity || (batched > 0 && run + 1 == runs + count)) {
      const uint64_t blocks = std::min<uint64_t>(longest / kPageBytes + 1, 2048);
      launch<fill_runs>(stream, dim3(blocks, batched), batch);
      batched = longest = 0;
    }
  }
}

}  // namespace hwsafe::kernels
