#include "bindings/batch.h"

#include <algorithm>
#include <utility>

#include "bindings/host_integers.h"

namespace hwsafe {
namespace {

using std::int32_t;

int32_t as_offset(int64_t total, const char* what) {
  if (total > INT32_MAX) fail(Fault::kMetadata, kPad, ": the batch has over 2^31 - 1 ", what);
  return int32_t(total);
}

}  // namespace

Batch::Batch(py::handle seq_lens, py::handle query_lens) {
  const Argument seq{kPad, "seq_lens"}, query{kPad, "query_lens"};
  const int64_t requests = host_integers::length(seq_lens, seq);
  seq_lens_.resize(requests);
  host_integers::read(seq_lens, seq, seq_lens_.data(), requests);

  query_offsets_.assign(requests + 1, 1);
  int32_t* lengths = query_offsets_.data() + 1;
  if (PyIndex_Check(query_lens.ptr()) && !py::hasattr(query_lens, "__len__")) {
    std::fill_n(lengths, requests, as_offset(host_integers::count(query_lens, query), "tokens"));
  } else if (!query_lens.is_none()) {
    const int64_t given = host_integers::length(query_lens, query);
    if (given != requests) {
      fail(Fault::kMetadata, query, " has ", given, " entries but seq_lens has ", requests);
    }
    host_integers::read(query_lens, query, lengths, requests);
  }

  query_offsets_[0] = 0;
  uniform_query_len_ = requests ? lengths[0] : 0;
  for (int64_t row = 0; row < requests; ++row) {
    const int32_t length = lengths[row];
    if (length < 0 || length > seq_lens_[row]) {
      fail(Fault::kMetadata, kPad, ": request ", row, " has query length ", length,
           " and sequence length ", seq_lens_[row],
           "; a sequence length counts this step's tokens, and neither may be negative");
    }
    if (length != uniform_query_len_) uniform_query_len_ = 0;
    lengths[row] = as_offset(int64_t{query_offsets_[row]} + length, "tokens");
  }
}

int64_t Batch::count_pages(int page_size) const {
  int64_t pages = 0;
  for (int32_t length : seq_lens_) pages += kernels::ceil_div<int64_t>(length, page_size);
  return pages;
}

int64_t Batch::staged_integers(const Derived& derived) const {
  const int64_t requests = num_reqs(), tokens = num_tokens();
  return 2 * requests + 1 + derived.tokens * 2 * tokens + derived.pages * (requests + 1) +
         derived.sparse * (tokens + 1);
}

kernels::Staged Batch::stage(const Derived& derived, int32_t* memory) const {
  const int requests = num_reqs(), tokens = num_tokens();
  const auto take = [&](bool needed, int64_t count) {
    return needed ? std::exchange(memory, memory + count) : nullptr;
  };
  int32_t* seq_lens = take(true, requests);
  int32_t* query_offsets = take(true, requests + 1);
  int32_t* token_requests = take(derived.tokens, tokens);
  int32_t* positions = take(derived.tokens, tokens);
  int32_t* page_offsets = take(derived.pages, requests + 1);
  int32_t* sparse_offsets = take(derived.sparse, tokens + 1);

  std::copy(seq_lens_.begin(), seq_lens_.end(), seq_lens);
  std::copy(query_offsets_.begin(), query_offsets_.end(), query_offsets);
  if (page_offsets) page_offsets[0] = 0;
  if (sparse_offsets) sparse_offsets[0] = 0;
  for (int row = 0; row < requests; ++row) {
    if (page_offsets) {
      const int64_t pages = kernels::ceil_div<int64_t>(seq_lens_[row], derived.page_size);
      page_offsets[row + 1] = as_offset(page_offsets[row] + pages, "pages");
    }
    if (!positions && !sparse_offsets) continue;
    for (int token = query_offsets_[row]; token < query_offsets_[row + 1]; ++token) {
      const int32_t position = seq_lens_[row] - (query_offsets_[row + 1] - token);
      if (positions) {
        positions[token] = position;
        token_requests[token] = row;
      }
      if (sparse_offsets) {
        const int64_t selected = std::min(position + 1, derived.sparse_topk);
        sparse_offsets[token + 1] = as_offset(sparse_offsets[token] + selected, "selected tokens");
      }
    }
  }
  return {seq_lens, query_offsets, token_requests, positions, page_offsets, sparse_offsets};
}

}  // namespace hwsafe
