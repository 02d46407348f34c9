#include "bindings/bindings.h"

#include <utility>

#include "ascend/api.h"
#include "ascend/composed.h"
#include "core/dlpack.h"

namespace hwsafe {
namespace {

int (*torch_view)(void*, dlpack::Tensor*);

// DLPack reports ordinary strides even for a tensor that torch_npu has laid out in tiles.
int view_plain(void* object, dlpack::Tensor* out) {
  if (const int failure = torch_view(object, out)) return failure;
  if (out->device.type != dlpack::kCpu) {
    ascend::lent.require_plain_format(py::handle(static_cast<PyObject*>(object)));
  }
  return 0;
}

// Returns the table through which this module is to read tensors.
py::capsule borrow_operators(const py::capsule& exchange_table, const py::kwargs& lent) {
  const auto take = [&](const char* name) { return py::object(lent[name]).release(); };
  ascend::lent = {take("view"), take("indexing"), take("decode"), take("require_plain_format")};
  static dlpack::ExchangeTable checked;
  checked = *exchange_table.get_pointer<dlpack::ExchangeTable>();
  torch_view = std::exchange(checked.view, &view_plain);
  return py::capsule(&checked);
}

bool is_pinned(std::uintptr_t address) {
  aclrtPtrAttributes attributes;
  HWSAFE_ACL(aclrtPointerGetAttributes, reinterpret_cast<void*>(address), &attributes);
  return attributes.location.type == ACL_MEM_LOCATION_TYPE_HOST;
}

}  // namespace

void bind_vendor(py::module_& module) {
  module.attr("ACL_VERSION") = py::make_tuple(ACL_MAJOR_VERSION, ACL_MINOR_VERSION);
  module.def("borrow_operators", &borrow_operators);
  module.def("is_pinned", [](int device, std::uintptr_t address) {
    const ascend::OnDevice scope(device);
    return is_pinned(address);
  });
}

}  // namespace hwsafe
