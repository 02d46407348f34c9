// Hands rows that have been checked to the composed operators, as words, so that no dtype matters.
#include "kernels/indexing.h"

#include <tuple>

#include "ascend/composed.h"

namespace hwsafe::kernels {
namespace {

using ascend::Sizes;

class Words {
 public:
  Words(const Rows& rows, Stream stream) : rows_(rows), device_(stream.device) {
    const RowShape& row = rows.shape;
    int64_t bits = row.run | rows.table_stride | rows.dense_stride |
                   reinterpret_cast<int64_t>(rows.table) | reinterpret_cast<int64_t>(rows.dense);
    for (int axis = 0; axis < row.axes; ++axis) bits |= row.stride[axis];
    // Of the integers, masked_fill runs on the AI Core only for int32 and int8.
    unit_ = bits % 4 == 0 ? 4 : 1;

    row_sizes_ = {row.run / unit_};
    table_strides_ = dense_strides_ = {unit_};
    for (int axis = 0; axis < row.axes; ++axis) {
      dense_strides_.insert(dense_strides_.begin(), dense_strides_[0] * row_sizes_[0]);
      table_strides_.insert(table_strides_.begin(), row.stride[axis]);
      row_sizes_.insert(row_sizes_.begin(), row.size[axis]);
    }
  }

  py::object table() const {
    return view(rows_.table, rows_.table_rows, rows_.table_stride, table_strides_);
  }

  py::object dense() const {
    return view(rows_.dense, rows_.dense_rows, rows_.dense_stride, dense_strides_);
  }

  py::object indices(int64_t count) const {
    const Integers& indices = rows_.indices;
    return ascend::view(device_, indices.data, indices.itemsize, {count}, {indices.stride});
  }

  py::object misses() const {
    return rows_.misses ? ascend::view(device_, rows_.misses, sizeof(int64_t), {}, {}) : py::none();
  }

  py::bytes fill() const { return {reinterpret_cast<const char*>(&rows_.fill), sizeof(Pattern)}; }

 private:
  py::object view(char* data, int64_t count, int64_t stride, Sizes strides) const {
    Sizes shape = row_sizes_;
    shape.insert(shape.begin(), count);
    strides.insert(strides.begin(), stride);
    return ascend::view(device_, data, unit_, shape, strides);
  }

  const Rows& rows_;
  int device_;
  int64_t unit_;
  Sizes row_sizes_, table_strides_, dense_strides_;
};

}  // namespace

void gather(const Rows& rows, const IdRanges& ranges, Stream stream) {
  const py::gil_scoped_acquire locked;
  const Words words(rows, stream);
  py::list triples;
  for (const auto* range = ranges.ranges; range != ranges.ranges + ranges.count; ++range) {
    if (range->length) triples.append(std::tuple(range->first_id, range->length, range->first_row));
  }
  ascend::lent.indexing.attr("gather")(words.table(), words.indices(rows.dense_rows), triples,
                                       words.fill(), words.dense(), words.misses());
}

std::size_t put_scratch_bytes(const Rows&) { return 0; }

void put(const Rows& rows, void*, Stream stream) {
  const py::gil_scoped_acquire locked;
  const Words words(rows, stream);
  ascend::lent.indexing.attr("put")(words.table(), words.indices(rows.dense_rows), words.dense(),
                                    words.misses());
}

std::size_t repeat_scratch_bytes(const Rows&) { return 0; }

void repeat(const Rows& rows, void*, Stream stream) {
  const py::gil_scoped_acquire locked;
  const Words words(rows, stream);
  ascend::lent.indexing.attr("repeat")(words.table(), words.indices(rows.table_rows), kRepeatLimit,
                                       words.dense(), words.misses());
}

}  // namespace hwsafe::kernels
