#pragma once

#include "core/driver.h"

namespace hwsafe {

// Zeroed host memory that is given back to the system, not cached, when the buffer goes.
class HostBuffer {
 public:
  HostBuffer(std::size_t size, int device, bool pinned);
  HostBuffer(const HostBuffer&) = delete;
  HostBuffer& operator=(const HostBuffer&) = delete;
  ~HostBuffer();

  void* data() const { return data_; }
  std::size_t size() const { return size_; }
  // Where kernels see the buffer. Zero unless it is pinned.
  Address device_address() const { return device_address_; }

 private:
  void* data_;
  std::size_t size_;
  int device_;
  int process_;
  Address device_address_ = 0;
};

}  // namespace hwsafe
