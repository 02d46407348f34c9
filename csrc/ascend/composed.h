// What stands in for kernels: the functions of hwsafe.backends.composed, called on integer views of
// the memory that a kernel would have been given. All of this needs the GIL.
#pragma once

#include <pybind11/stl.h>

#include <cstdint>
#include <vector>

#include "bindings/bindings.h"

namespace hwsafe::ascend {

using Sizes = std::vector<std::int64_t>;

// See hwsafe.backends.ascend. The references are leaked, to outlive the interpreter.
struct Lent {
  py::handle view, indexing, decode, require_plain_format;
};
inline Lent lent;

// A tensor of signed integers that owns nothing. The strides are in bytes.
inline py::object view(int device, const void* data, std::int64_t itemsize, const Sizes& shape,
                       const Sizes& strides) {
  return lent.view(device, reinterpret_cast<std::uintptr_t>(data), itemsize, shape, strides);
}

}  // namespace hwsafe::ascend
