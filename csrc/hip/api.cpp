#include "hip/api.h"

namespace hwsafe::hip {

void raise(const char* name, hipError_t result, const char* advice) {
  forget_last_error();
  fail(result == hipErrorOutOfMemory ? Fault::kOutOfMemory : Fault::kDriver, name,
       " failed: ", hipGetErrorString(result), " (HIP error ", int(result), ")", advice);
}

OnDevice::OnDevice(int device) : device_(device) {
  check("hipGetDevice", hipGetDevice(&previous_));
  // Even if it is current: this is also what starts the runtime on a new thread.
  check("hipSetDevice", hipSetDevice(device));
}

OnDevice::~OnDevice() {
  if (previous_ == device_) return;
  report_failure([&] { check("hipSetDevice", hipSetDevice(previous_)); });
}

namespace {

void exchange_capture_mode(hipStreamCaptureMode& mode) {
  check("hipThreadExchangeStreamCaptureMode", hipThreadExchangeStreamCaptureMode(&mode));
}

}  // namespace

BesideCapture::BesideCapture(int device) : on_device_(device) { exchange_capture_mode(mode_); }

BesideCapture::~BesideCapture() {
  report_failure([&] { exchange_capture_mode(mode_); });
}

}  // namespace hwsafe::hip
