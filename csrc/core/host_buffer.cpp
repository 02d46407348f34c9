#include "core/host_buffer.h"

#include <unistd.h>

#include "core/posix.h"

namespace hwsafe {

HostBuffer::HostBuffer(std::size_t size, int device, bool pinned)
    : data_(posix::map_anonymous(size, PROT_READ | PROT_WRITE)),
      size_(size),
      device_(device),
      process_(getpid()) {
  if (!pinned) return;
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  for (std::size_t offset = 0; offset < size; offset += page) {
    static_cast<volatile char*>(data_)[offset] = 0;
  }
  try {
    device_address_ = driver::pin(device, data_, size);
  } catch (...) {
    unmap();
    throw;
  }
}

HostBuffer::~HostBuffer() {
  // A forked child has no driver context, and may have other memory at this address.
  if (process::exiting || getpid() != process_) return;
  // Addresses that the driver still has registered must not be handed out again.
  if (!device_address_ || give_back([&] { driver::unpin(device_, data_); })) unmap();
}

void HostBuffer::unmap() noexcept {
  give_back([&] { posix::unmap(data_, size_); });
}

}  // namespace hwsafe
