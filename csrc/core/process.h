// Process-wide switches that every driver honours.
#pragma once

#include <atomic>

#include "core/error.h"

namespace hwsafe::process {

// Once set, destructors leak rather than call a driver that may be gone.
inline std::atomic<bool> exiting{false};

// Counts down this thread's driver calls and fails the one that reaches zero. Rollback paths
// cannot be exercised on healthy hardware in any other way.
inline thread_local long calls_until_fault = 0;

inline void before_driver_call(const char* name) {
  if (calls_until_fault > 0 && --calls_until_fault == 0) {
    fail(Fault::kDriver, name, " failed: injected fault");
  }
}

}  // namespace hwsafe::process
