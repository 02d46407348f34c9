#include "hip/bindings.h"

#include "host/cpu_allocator.h"

void hwsafe::bind_vendor(py::module_& module) {
  hip::bind(module);
  module.def("route_cpu_allocations", &host::route_cpu_allocations);
}
