#include "core/host_buffer.h"

#include <unistd.h>

#include "core/pinned.h"
#include "core/posix.h"

namespace hwsafe {

HostBuffer::HostBuffer(std::size_t size, int device, bool pinned)
    : size_(size), device_(device), process_(getpid()) {
  if (pinned) {
    const Pinned memory = allocate_pinned(device, size);
    data_ = memory.data;
    device_address_ = memory.device_address;
  } else {
    data_ = posix::map_anonymous(size, PROT_READ | PROT_WRITE);
  }
}

HostBuffer::~HostBuffer() {
  // A forked child has no driver context, and may have other memory at this address.
  if (process::exiting || getpid() != process_) return;
  if (device_address_) {
    free_pinned(device_, data_, size_);
  } else {
    give_back([&] { posix::unmap(data_, size_); });
  }
}

}  // namespace hwsafe
