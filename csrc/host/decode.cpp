#include "kernels/decode.h"

#include <algorithm>

namespace hwsafe::kernels {
namespace {

// A wide row, such as a block table's, is worth a loop that the compiler can vectorise.
template <class T>
void write_wide_row(const Padding& padding, const Field& field, int32_t entry) {
  T* row = reinterpret_cast<T*>(field.buffer.at(entry, 0));
  const Grid& source = field.source;
  int32_t column = 0;
  if (entry >= padding.real_entries(field)) {
    return void(std::fill_n(row, field.buffer.width, T(padding.pad_value(field, entry))));
  }
  if (field.copies && source.itemsize == sizeof(T) && source.is_dense()) {
    std::memmove(row, source.at(entry, 0), source.width * sizeof(T));
    column = source.width;
  }
  for (; column < field.buffer.width; ++column) padding.write(field, entry, column);
}

void write_row(const Padding& padding, const Field& field, int32_t entry) {
  if (field.buffer.width > 1 && field.buffer.is_dense()) {
    if (field.buffer.itemsize == 2) return write_wide_row<std::int16_t>(padding, field, entry);
    if (field.buffer.itemsize == 4) return write_wide_row<int32_t>(padding, field, entry);
    if (field.buffer.itemsize == 8) return write_wide_row<int64_t>(padding, field, entry);
  }
  for (int32_t column = 0; column < field.buffer.width; ++column)
    padding.write(field, entry, column);
}

}  // namespace

void pad(const Step& shared_step, const Field* fields, std::size_t count, Stream) {
  const Step step = shared_step;  // Copies, which stores through char* cannot alias.
  const Padding padding(step);
  for (std::size_t index = 0; index < count; ++index) {
    const Field field = fields[index];
    if (field.role == Role::kPageIndices) {
      for (int64_t item = 0; item < padding.items(field); ++item) padding.write(field, item);
      continue;
    }
    for (int32_t entry = padding.first_entry(field); entry < field.end; ++entry) {
      write_row(padding, field, entry);
    }
  }
}

}  // namespace hwsafe::kernels
