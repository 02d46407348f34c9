// Checked POSIX memory calls.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/error.h"
#include "core/process.h"

namespace hwsafe::posix {

template <class Call>
void check(const char* name, Call succeeded) {
  process::before_driver_call(name);
  if (succeeded()) return;
  const int code = errno;
  fail(code == ENOMEM ? Fault::kOutOfMemory : Fault::kDriver, name,
       " failed: ", std::strerror(code),
       code == ENOMEM ? ", or the process has reached vm.max_map_count" : "");
}

inline constexpr std::int64_t kHugePage = 2 << 20;

inline void prefer_huge_pages(void* memory, std::size_t size) {
  if (size < kHugePage) return;
  const auto start = reinterpret_cast<std::uintptr_t>(memory);
  const std::size_t before = start % sysconf(_SC_PAGESIZE);
  // Only advice: it is refused where the kernel has no huge pages.
  static_cast<void>(madvise(reinterpret_cast<void*>(start - before), size + before, MADV_HUGEPAGE));
}

inline void* map_anonymous(std::size_t size, int protection) {
  void* memory = nullptr;
  check("mmap", [&] {
    memory = mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return memory != MAP_FAILED;
  });
  prefer_huge_pages(memory, size);
  return memory;
}

inline void unmap(void* memory, std::size_t size) {
  check("munmap", [&] { return munmap(memory, size) == 0; });
}

}  // namespace hwsafe::posix
