#include "bindings/host_integers.h"

#include <pybind11/numpy.h>

#include <algorithm>

namespace hwsafe::host_integers {
namespace {

bool is_list(py::handle values) {
  return PyList_Check(values.ptr()) || PyTuple_Check(values.ptr());
}

// Reading a device tensor would wait for the device.
void require_on_host(py::handle value, const Argument& argument) {
  if (torch::is_tensor(value) && !value.attr("is_cpu").cast<bool>()) {
    fail(Fault::kType, argument, " must be host data, but is a tensor on ",
         std::string(py::str(value.attr("device"))));
  }
}

int64_t integer(py::handle value, const Argument& argument) {
  if (!PyLong_Check(value.ptr())) require_on_host(value, argument);
  const int64_t result = PyLong_AsLongLong(value.ptr());
  if (result == -1 && PyErr_Occurred()) {
    const bool too_large = PyErr_ExceptionMatches(PyExc_OverflowError);
    PyErr_Clear();
    if (too_large)
      fail(Fault::kValue, argument, " has ", show(value), ", which does not fit int64");
    fail(Fault::kType, argument, " has ", show(value), " where an integer is needed");
  }
  return result;
}

template <class T, class From>
void narrow(const char* from, int64_t stride, int64_t size, const Argument& argument, T* out) {
  for (int64_t index = 0; index < size; ++index) {
    From value;
    std::memcpy(&value, from + index * stride, sizeof value);
    out[index] = T(value);
    if (out[index] != value)
      fail(Fault::kValue, argument, " has ", value, ", which does not fit int32");
  }
}

// An int32 or int64 array of `ndim` axes.
py::array as_array(py::handle values, const Argument& argument, int ndim) {
  require_on_host(values, argument);
  py::array array = py::array::ensure(values);
  if (array && !py::isinstance<py::array_t<std::int32_t>>(array)) {
    // Without `forcecast`, NumPy converts only what it can convert exactly.
    array = array.size() ? py::array(py::array_t<int64_t, 0>::ensure(array))
                         : py::array(py::array_t<int64_t>::ensure(array));
  }
  if (!array) {
    fail(Fault::kType, argument, " must hold integers, but is ", type_name(values),
         py::hasattr(values, "dtype") ? " of " + std::string(py::str(values.attr("dtype"))) : "");
  }
  if (array.ndim() != ndim) {
    fail(Fault::kValue, argument, " has ", array.ndim(), " axes but must have ", ndim);
  }
  return array;
}

template <class T>
void read_row(const py::array& array, int64_t row, const Argument& argument, T* out, int64_t size) {
  const int last = array.ndim() - 1;
  const char* from = static_cast<const char*>(array.data()) + row * array.strides(0);
  size = std::min<int64_t>(size, array.shape(last));
  if (array.itemsize() == sizeof(T) && array.strides(last) == sizeof(T)) {
    return void(std::memcpy(out, from, size * sizeof(T)));
  }
  const auto read = array.itemsize() == 4 ? narrow<T, std::int32_t> : narrow<T, int64_t>;
  read(from, array.strides(last), size, argument, out);
}

}  // namespace

int64_t length(py::handle values, const Argument& argument) {
  const int64_t size = PySequence_Check(values.ptr()) || torch::is_tensor(values)
                           ? PyObject_Length(values.ptr())
                           : -1;
  if (size < 0) {
    PyErr_Clear();
    fail(Fault::kType, argument, " must be a list or an array, not ", show(values));
  }
  return size;
}

py::object item(py::handle values, int64_t index) {
  PyObject* found = PySequence_GetItem(values.ptr(), index);
  if (!found) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(found);
}

int64_t count(py::handle value, const Argument& argument) {
  const int64_t result = integer(value, argument);
  if (result < 0) fail(Fault::kValue, argument, " is ", result, " but must not be negative");
  return result;
}

template <class T>
void read(py::handle values, const Argument& argument, T* out, int64_t size) {
  if (!is_list(values)) return read_row(as_array(values, argument, 1), 0, argument, out, size);
  // The bound is read each time, since an element's __index__ could shorten the list.
  for (int64_t index = 0; index < std::min(size, PySequence_Fast_GET_SIZE(values.ptr())); ++index) {
    const int64_t value = integer(PySequence_Fast_GET_ITEM(values.ptr(), index), argument);
    narrow<T, int64_t>(reinterpret_cast<const char*>(&value), 0, 1, argument, out + index);
  }
}

std::vector<int64_t> row_lengths(py::handle rows, const Argument& argument) {
  std::vector<int64_t> lengths(length(rows, argument));
  if (is_list(rows)) {
    for (std::size_t row = 0; row < lengths.size(); ++row)
      lengths[row] = length(item(rows, row), argument);
  } else if (!lengths.empty()) {
    std::fill(lengths.begin(), lengths.end(), as_array(rows, argument, 2).shape(1));
  }
  return lengths;
}

template <class T>
void read_rows(py::handle rows, const Argument& argument, const std::vector<int64_t>& lengths,
               int64_t width, T fill, T* out) {
  std::optional<py::array> array;
  if (!is_list(rows) && !lengths.empty()) array = as_array(rows, argument, 2);
  if (array && array->itemsize() == sizeof(T) && array->flags() & py::array::c_style) {
    return void(std::memcpy(out, array->data(), lengths.size() * width * sizeof(T)));
  }
  for (std::size_t row = 0; row < lengths.size(); ++row, out += width) {
    if (array) {
      read_row(*array, row, argument, out, lengths[row]);
    } else {
      read(item(rows, row), argument, out, lengths[row]);
    }
    std::fill(out + lengths[row], out + width, fill);
  }
}

template void read(py::handle, const Argument&, std::int32_t*, int64_t);
template void read(py::handle, const Argument&, int64_t*, int64_t);
template void read_rows(py::handle, const Argument&, const std::vector<int64_t>&, int64_t,
                        std::int32_t, std::int32_t*);
template void read_rows(py::handle, const Argument&, const std::vector<int64_t>&, int64_t, int64_t,
                        int64_t*);

}  // namespace hwsafe::host_integers
