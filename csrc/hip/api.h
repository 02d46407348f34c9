// Checked calls to the HIP runtime, which this module shares with torch.
#pragma once

#include <hip/hip_runtime_api.h>

#include "core/process.h"

namespace hwsafe::hip {

// HIP remembers a thread's last error, and torch would report it after its next launch.
inline void forget_last_error() { static_cast<void>(hipGetLastError()); }

[[noreturn]] void raise(const char* name, hipError_t result, const char* advice = "");

inline void check(const char* name, hipError_t result) {
  if (result != hipSuccess) raise(name, result);
}

#define HWSAFE_HIP(name, ...) \
  (process::before_driver_call(#name), hip::check(#name, name(__VA_ARGS__)))

// Makes a device current, and afterwards the one that was.
class OnDevice {
 public:
  explicit OnDevice(int device);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();

 private:
  int device_;
  int previous_ = 0;
};

// The same, for calls that would otherwise invalidate a graph capture they have no part in.
class BesideCapture {
 public:
  explicit BesideCapture(int device);
  ~BesideCapture();

 private:
  OnDevice on_device_;
  hipStreamCaptureMode mode_ = hipStreamCaptureModeRelaxed;
};

}  // namespace hwsafe::hip
