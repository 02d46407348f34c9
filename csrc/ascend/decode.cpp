// Evaluates Padding on the host and uploads the result. What depends on a value that is only on the
// device is finished there, by the composed operators.
#include "kernels/decode.h"

#include <pybind11/numpy.h>

#include "ascend/composed.h"
#include "bindings/batch.h"

namespace hwsafe::kernels {
namespace {

template <class... Arguments>
py::object compose(const char* name, Arguments&&... arguments) {
  return ascend::lent.decode.attr(name)(std::forward<Arguments>(arguments)...);
}

// A value as a buffer of this width holds it.
int64_t narrowed(int64_t value, int32_t itemsize) {
  int64_t cell = 0;
  const Grid grid{reinterpret_cast<char*>(&cell), 0, 0, 0, 1, 1, 1, itemsize};
  grid.store(0, 0, value);
  return itemsize == 1 ? std::int8_t(cell) : grid.load(0);
}

class FieldWriter {
 public:
  FieldWriter(const Step& step, const Field& field, int device)
      : step_(step),
        padding_(step),
        field_(field),
        device_(device),
        fill_(narrowed(field.fill, field.buffer.itemsize)),
        source_on_device_(field.source.itemsize && !field.source_on_host) {}

  void write() const {
    if (field_.buffer.width == 0) return;
    const int32_t real = lesser(padding_.real_entries(field_), field_.end);
    const bool writes_real = padding_.first_entry(field_) < real;
    if (writes_real && !source_on_device_) return upload(field_, 0, field_.end);
    if (writes_real) write_from_device(real);
    if (real < field_.end) write_padding(real);
  }

  void write_page_indices(const Field* page_offsets) const {
    const int32_t* offsets = step_.staged.page_offsets;
    const int32_t reqs = step_.num_reqs, real = offsets ? offsets[reqs] : 0;
    if (field_.derives && real > 0) source_on_device_ ? locate_pages(real) : upload_pages(real);

    const int64_t pages = lesser<int64_t>(padding_.pad_pages(step_.rows), field_.buffer.entries);
    if (pages == 0) return;
    if (offsets || reqs == 0) {
      entries(real, lesser<int64_t>(real + pages, field_.buffer.entries)).attr("fill_")(fill_);
    } else {
      compose("fill_after", entries(0, field_.buffer.entries),
              view(page_offsets->buffer, reqs, reqs + 1), pages, fill_);
    }
  }

 private:
  py::object view(const Grid& grid, int64_t first, int64_t end) const {
    const int64_t outer = grid.inner ? grid.width / grid.inner : 0;
    return ascend::view(device_, grid.data + first * grid.entry_stride, grid.itemsize,
                        {end - first, outer, grid.inner},
                        {grid.entry_stride, grid.outer_stride, grid.inner_stride});
  }
  py::object entries(int64_t first, int64_t end) const { return view(field_.buffer, first, end); }
  py::object source() const { return view(field_.source, 0, field_.source.entries); }

  // Redirects the field to a new host array of `count` entries.
  static py::array mirror(Field& field, int32_t count) {
    Grid& grid = field.buffer;
    py::array values(py::dtype("i" + std::to_string(grid.itemsize)), {count, grid.width});
    grid.data = static_cast<char*>(values.mutable_data());
    grid.entry_stride = int64_t{grid.width} * grid.itemsize;
    grid.inner_stride = grid.itemsize;
    grid.inner = grid.width;
    grid.entries = count;
    return values;
  }

  // The last offset that the mirror holds is zero, so any offsets after it count from there.
  void upload(Field field, int32_t first, int32_t end) const {
    py::array values = mirror(field, end);
    if (first > 0) field.buffer.store(first - 1, 0, 0);
    for (int32_t entry = first; entry < end; ++entry) {
      for (int32_t column = 0; column < field.buffer.width; ++column) {
        padding_.write(field, entry, column);
      }
    }
    compose("upload", entries(first, end), values[py::slice(first, end, 1)]);
  }

  void write_padding(int32_t first) const {
    const bool continues = field_.role == Role::kPageOffsets || field_.role == Role::kSparseOffsets;
    Field padded = field_;
    padded.copies = padded.derives = false;
    if (!continues && is_constant(first)) {
      const int64_t value = narrowed(padding_.pad_value(padded, first), field_.buffer.itemsize);
      entries(first, field_.end).attr("fill_")(value);
      return;
    }
    upload(padded, first, field_.end);
    if (continues && first > 0) {
      compose("count_from", entries(first, field_.end), entries(first - 1, first));
    }
  }

  bool is_constant(int32_t first) const {
    for (int32_t entry = first + 1; entry < field_.end; ++entry) {
      if (padding_.pad_value(field_, entry) != padding_.pad_value(field_, first)) return false;
    }
    return true;
  }

  void write_from_device(int32_t real) const {
    const py::object target = entries(0, real);
    if (field_.copies) {
      compose("copy_rows", target, view(field_.source, 0, real), fill_);
      return;
    }
    const py::array_t<int32_t> requests(real, step_.staged.token_requests);
    if (field_.role == Role::kTokenBlockTable) {
      compose("copy_rows", target, compose("select_rows", source(), requests), fill_);
    } else {
      compose("locate", target, source(), requests,
              py::array_t<int32_t>(real, step_.staged.positions), field_.block_size, fill_);
    }
  }

  void upload_pages(int32_t real) const {
    Field field = field_;
    const py::array values = mirror(field, real);
    for (int64_t item = 0; item < int64_t{kLanes} * step_.num_reqs; ++item) {
      padding_.write(field, item);
    }
    compose("upload", entries(0, real), values);
  }

  void locate_pages(int32_t real) const {
    const int32_t* offsets = step_.staged.page_offsets;
    py::array_t<int32_t> requests(real), pages(real);
    for (int32_t request = 0; request < step_.num_reqs; ++request) {
      for (int32_t entry = offsets[request]; entry < offsets[request + 1]; ++entry) {
        requests.mutable_at(entry) = request;
        pages.mutable_at(entry) = entry - offsets[request];
      }
    }
    compose("locate", entries(0, real), source(), requests, pages,
            field_.block_size / step_.page_size, fill_);
  }

  const Step& step_;
  Padding padding_;
  const Field& field_;
  int device_;
  int64_t fill_;
  bool source_on_device_;
};

}  // namespace

void pad(const Step& step, const Field* fields, std::size_t count, Stream stream) {
  if (step.device_reqs.data || step.device_tokens.data) {
    fail(Fault::kBackend, kPad, ": on Ascend the padding is worked out on the host, which cannot ",
         "read a count from the device without waiting; pass num_reqs and num_tokens as ints");
  }
  if (driver::is_capturing(stream)) {
    fail(Fault::kState, kPad, ": on Ascend the padding is uploaded from the host, which is not ",
         "legal in graph capture; pad before each replay");
  }
  const Field* page_offsets = nullptr;
  for (const Field* field = fields; field != fields + count; ++field) {
    if (field->role == Role::kPageOffsets) page_offsets = field;
    if (field->role != Role::kPageIndices) FieldWriter(step, *field, stream.device).write();
  }
  // These come last, because they may have to read the offsets from the device.
  for (const Field* field = fields; field != fields + count; ++field) {
    if (field->role != Role::kPageIndices) continue;
    FieldWriter(step, *field, stream.device).write_page_indices(page_offsets);
  }
}

}  // namespace hwsafe::kernels
