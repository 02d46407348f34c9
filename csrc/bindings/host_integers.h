// Reading integers from lists, tuples, NumPy arrays and CPU tensors. A value that is no integer or
// does not fit is an error; nothing is rounded or wrapped.
#pragma once

#include <vector>

#include "bindings/tensor.h"

namespace hwsafe::host_integers {

int64_t length(py::handle values, const Argument& argument);
py::object item(py::handle values, int64_t index);

// One integer that is not negative.
int64_t count(py::handle value, const Argument& argument);

// `T` is int32_t or int64_t, and `size` is the length of `values`.
template <class T>
void read(py::handle values, const Argument& argument, T* out, int64_t size);

// The length of each row of a two-dimensional array or of a list of lists.
std::vector<int64_t> row_lengths(py::handle rows, const Argument& argument);

// Rows shorter than `width` are completed with `fill`.
template <class T>
void read_rows(py::handle rows, const Argument& argument, const std::vector<int64_t>& lengths,
               int64_t width, T fill, T* out);

}  // namespace hwsafe::host_integers
