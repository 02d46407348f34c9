// CANN's ACL runtime, opened at run time so that the module imports without it.
#pragma once

#include <acl/acl.h>

#include "core/process.h"

namespace hwsafe::ascend {

void* find_symbol(const char* name);
[[noreturn]] void raise(const char* name, aclError result);

#define HWSAFE_ACL_FUNCTION(name)                                                               \
  [] {                                                                                          \
    static const auto function = reinterpret_cast<decltype(&name)>(ascend::find_symbol(#name)); \
    return function;                                                                            \
  }()

#define HWSAFE_ACL(name, ...) \
  (process::before_driver_call(#name), ascend::check(#name, HWSAFE_ACL_FUNCTION(name)(__VA_ARGS__)))

inline void check(const char* name, aclError result) {
  if (result != ACL_SUCCESS) raise(name, result);
}

// Makes a device's default context current, which is the one that torch_npu uses.
class OnDevice {
 public:
  explicit OnDevice(int device);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();

 private:
  // ACL cannot clear a thread's context, so a thread that had none keeps the new one.
  aclrtContext displaced_ = nullptr;
};

// The same, for calls that would otherwise invalidate a graph capture they have no part in.
class BesideCapture {
 public:
  explicit BesideCapture(int device);
  ~BesideCapture();

 private:
  OnDevice on_device_;
  aclmdlRICaptureMode mode_ = ACL_MODEL_RI_CAPTURE_MODE_RELAXED;
};

}  // namespace hwsafe::ascend
