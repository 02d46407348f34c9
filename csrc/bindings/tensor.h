// Torch tensors as native code sees them: through DLPack, and a few callables that Python lends.
#pragma once

#include <optional>
#include <string>

#include "bindings/bindings.h"
#include "core/dlpack.h"
#include "core/driver.h"
#include "core/error.h"
#include "kernels/portable.h"

namespace hwsafe {

using std::int64_t;

// Names an argument in errors, as in "masked_gather: ids".
struct Argument {
  const char* call;
  std::string_view name;
};

inline std::ostream& operator<<(std::ostream& out, const Argument& argument) {
  return out << argument.call << ": " << argument.name;
}

// A borrowed view. It is valid while the tensor lives and keeps its shape.
class Tensor {
 public:
  Tensor(py::handle object, Argument argument);

  py::handle object() const { return object_; }
  const Argument& argument() const { return argument_; }
  char* data() const { return static_cast<char*>(view_.data) + view_.byte_offset; }
  int ndim() const { return view_.ndim; }
  int64_t size(int axis) const { return view_.shape[axis]; }
  int64_t stride(int axis) const { return view_.strides[axis] * itemsize(); }
  int64_t itemsize() const { return view_.dtype.bits * view_.dtype.lanes / 8; }
  int64_t count(int first_axis, int end_axis) const;
  int64_t numel() const { return count(0, ndim()); }
  int device() const { return view_.device.type == dlpack::kCpu ? 0 : view_.device.index; }

  bool is_index() const { return view_.dtype.code == dlpack::kInt && itemsize() >= 4; }
  bool has_dtype_of(const Tensor& other) const;
  bool is_beside(const Tensor& other) const;

  // The one stride, in bytes, that steps through these axes in order, if there is one.
  std::optional<int64_t> flat_stride(int first_axis, int end_axis) const;
  // Both err towards true.
  bool may_overlap(const Tensor& other) const;
  bool may_overlap_itself() const;

  void require_index() const;
  void require_dtype_of(const Tensor& other) const;
  void require_beside(const Tensor& other) const;
  void require_writable() const;

  // For errors: an attribute as Python prints it, and the shape.
  std::string show(const char* attribute) const;
  std::string show_shape() const;

 private:
  friend class Reader;
  Tensor() = default;

  py::handle object_;
  Argument argument_;
  dlpack::Tensor view_;
};

// Reads a call's tensors, and finds out whether the call may skip torch's dispatcher. It may if
// nothing is tracing, and each tensor is an ordinary one that needs no gradient and whose memory
// holds its values. The first must also be on this module's kind of device.
class Reader {
 public:
  // `dispatched` is True for a call that has come through the dispatcher.
  explicit Reader(py::handle dispatched);

  // Once `declines` is true, what these have returned must not be used.
  Tensor read(py::handle object, Argument argument);
  std::optional<Tensor> read_optional(py::handle object, Argument argument);
  bool declines() const { return declines_; }

 private:
  bool is_plain(const Tensor& tensor) const;

  bool dispatched_;
  bool declines_;
  bool first_ = true;
};

std::string show(py::handle object);
const char* type_name(py::handle object);

namespace torch {

bool is_tensor(py::handle object);

Stream current_stream(const Tensor& on);
void* current_stream(int device);

// A new contiguous tensor with the dtype and device of `like`.
py::object empty(const Tensor& like, const int64_t* shape, int ndim);

// Tells autograd that these tensors were written.
void bump_versions(py::handle tensors);

kernels::Pattern fill_pattern(py::handle value, const Tensor& like);

}  // namespace torch
}  // namespace hwsafe
