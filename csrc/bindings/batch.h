// One step's requests as the host knows them: the single source of every derived field.
#pragma once

#include <vector>

#include "bindings/tensor.h"
#include "kernels/decode.h"

namespace hwsafe {

inline constexpr const char* kPad = "pad_decode_metadata";

// Which of the optional arrays of kernels::Staged a step reads, and what they depend on.
struct Derived {
  bool tokens = false;
  bool pages = false;
  bool sparse = false;
  int page_size = 1;
  int sparse_topk = 0;
};

class Batch {
 public:
  // `query_lens` is a sequence, one length for every request, or None for 1.
  Batch(py::handle seq_lens, py::handle query_lens);

  int num_reqs() const { return int(seq_lens_.size()); }
  int num_tokens() const { return query_offsets_.back(); }
  // Zero if the requests differ, or there are none.
  int uniform_query_len() const { return uniform_query_len_; }
  const std::vector<std::int32_t>& seq_lens() const { return seq_lens_; }
  const std::vector<std::int32_t>& query_offsets() const { return query_offsets_; }
  int64_t count_pages(int page_size) const;

  // `stage` writes that many int32 to `memory`, and returns where each array begins.
  int64_t staged_integers(const Derived& derived) const;
  kernels::Staged stage(const Derived& derived, std::int32_t* memory) const;

 private:
  std::vector<std::int32_t> seq_lens_, query_offsets_;
  int uniform_query_len_ = 0;
};

}  // namespace hwsafe
