#pragma once

#include <hip/hip_version.h>

#include "bindings/bindings.h"
#include "hip/addresses.h"

namespace hwsafe::hip {

inline void bind(py::module_& module) {
  module.attr("HIP_VERSION") = std::pair(HIP_VERSION_MAJOR, HIP_VERSION_MINOR);
  module.def("recycle_addresses", [](bool wanted) { addresses::recycling = wanted; });
}

}  // namespace hwsafe::hip
