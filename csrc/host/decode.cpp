#include "kernels/decode.h"

#include <algorithm>
#include <utility>

namespace hwsafe::kernels {
namespace {

constexpr std::size_t kRoleCount = std::size_t(Role::kIsPadding) + 1;

// Steps and fields are passed by value here, so that no store to a buffer can alias them.

void write_strided(const Step step, const Field field) {
  const Padding padding(step);
  for (int32_t entry = padding.first_entry(field); entry < field.end; ++entry) {
    for (int32_t column = 0; column < field.buffer.width; ++column) {
      padding.write(field, entry, column);
    }
  }
}

bool has_rows(const Grid& buffer) { return buffer.width > 1 && buffer.is_dense(); }

// Contiguous rows, such as a block table's, are copied and filled whole.
template <class T>
void write_rows(const Step step, const Field field) {
  const Padding padding(step);
  const Grid &buffer = field.buffer, &source = field.source;
  const int32_t real = std::min(padding.real_entries(field), field.end);
  const bool copies_whole = field.copies && source.itemsize == sizeof(T) && source.is_dense();
  for (int32_t entry = padding.first_entry(field); entry < real; ++entry) {
    int32_t column = 0;
    if (copies_whole) {
      std::memmove(buffer.at(entry, 0), source.at(entry, 0), source.width * sizeof(T));
      column = source.width;
    }
    for (; column < buffer.width; ++column) padding.write(field, entry, column);
  }
  for (int32_t entry = real; entry < field.end; ++entry) {
    T* row = reinterpret_cast<T*>(buffer.at(entry, 0));
    std::fill_n(row, buffer.width, T(padding.pad_value(field, entry)));
  }
}

// Restating what is known as constants lets the compiler drop Padding's branches, and vectorise.
template <class T, Role kRole>
[[gnu::flatten]] void write_vector(const Step step, Field field) {
  field.role = kRole;
  field.buffer.entry_stride = field.buffer.itemsize = sizeof(T);
  field.buffer.inner = 1;
  const Padding padding(step);
  const int32_t real = std::min(padding.real_entries(field), field.end);
  for (int32_t entry = padding.first_entry(field); entry < real; ++entry) {
    padding.write(field, entry, 0);
  }
  for (int32_t entry = real; entry < field.end; ++entry) {
    field.buffer.store(entry, 0, padding.pad_value(field, entry));
  }
}

template <class T, std::size_t... kRoles>
void write_vector_by_role(const Step& step, const Field& field, std::index_sequence<kRoles...>) {
  static constexpr void (*kWriters[])(Step, Field) = {write_vector<T, Role(kRoles)>...};
  kWriters[std::size_t(field.role)](step, field);
}

template <class T>
void write_field(const Step& step, const Field& field) {
  const Grid& buffer = field.buffer;
  const bool is_vector = buffer.width == 1 && buffer.entry_stride == sizeof(T);
  if (is_vector && std::size_t(field.role) < kRoleCount) {
    return write_vector_by_role<T>(step, field, std::make_index_sequence<kRoleCount>());
  }
  (has_rows(buffer) ? write_rows<T> : write_strided)(step, field);
}

void write_page_indices(const Step step, const Field field) {
  const Padding padding(step);
  for (int64_t item = 0; item < padding.items(field); ++item) padding.write(field, item);
}

}  // namespace

void pad(const Step& step, const Field* fields, std::size_t count, Stream) {
  for (const Field* field = fields; field != fields + count; ++field) {
    if (field->role == Role::kPageIndices) {
      write_page_indices(step, *field);
    } else if (field->buffer.itemsize == 4) {
      write_field<int32_t>(step, *field);
    } else if (field->buffer.itemsize == 8) {
      write_field<int64_t>(step, *field);
    } else if (field->buffer.itemsize == 2 && has_rows(field->buffer)) {
      write_rows<std::int16_t>(step, *field);
    } else {
      write_strided(step, *field);
    }
  }
}

}  // namespace hwsafe::kernels
