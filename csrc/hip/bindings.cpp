#include "hip/bindings.h"

void hwsafe::bind_vendor(py::module_& module) { hip::bind(module); }
