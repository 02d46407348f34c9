// The CUDA driver library, opened at run time so that the module imports without it.
#pragma once

#include <cuda.h>

#include "core/process.h"

namespace hwsafe::cuda {

void* find_symbol(const char* name);
[[noreturn]] void raise(const char* name, CUresult result);

// cuda.h renames some functions to their current version, so the name is expanded before lookup.
#define HWSAFE_CU_FUNCTION(name) HWSAFE_CU_LOOKUP(name)
#define HWSAFE_CU_LOOKUP(name)                                                                \
  [] {                                                                                        \
    static const auto function = reinterpret_cast<decltype(&name)>(cuda::find_symbol(#name)); \
    return function;                                                                          \
  }()

#define HWSAFE_CU(name, ...) \
  (process::before_driver_call(#name), cuda::check(#name, HWSAFE_CU_FUNCTION(name)(__VA_ARGS__)))

inline void check(const char* name, CUresult result) {
  if (result != CUDA_SUCCESS) raise(name, result);
}

inline constexpr int kMaxDevices = 64;

// Makes a device's primary context current, which is the one that torch uses.
class OnDevice {
 public:
  explicit OnDevice(int device);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();

 private:
  bool pushed_ = false;
};

// The same, for calls that would otherwise invalidate a graph capture they have no part in.
class BesideCapture {
 public:
  explicit BesideCapture(int device);
  ~BesideCapture();

 private:
  OnDevice on_device_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

}  // namespace hwsafe::cuda
