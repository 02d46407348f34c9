#include "bindings/bindings.h"

#include <cuda.h>

namespace hwsafe {

void bind_vendor(py::module_& module) { module.attr("TOOLKIT_VERSION") = CUDA_VERSION; }

}  // namespace hwsafe
