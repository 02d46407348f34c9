#include "bindings/bindings.h"

#include "host/cpu_allocator.h"

namespace hwsafe {

void bind_vendor(py::module_& module) {
  module.def("route_cpu_allocations", &host::route_cpu_allocations);
}

}  // namespace hwsafe
