// The segment table: every range that the allocator hook has handed to torch, and who owns it.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "core/driver.h"

namespace hwsafe {

// Torch passes no context to the hook, so each owner has an entry point of its own.
inline constexpr int kMaxOwners = 1024;
inline constexpr int kNoOwner = -1;

struct SegmentInfo {
  Address address;
  std::uint64_t size;
  std::uint64_t requested;
  std::uint64_t serial;  // Addresses are reused; serials are not.
  std::int32_t owner;
  bool mapped;
  bool backed;
};

class SegmentTable {
 public:
  static SegmentTable& instance();

  // An owner is one region on one device. Closing it leaves its segments to be freed by torch.
  int open();
  void close(int owner);

  // `fill` is the byte that new segments start with, if any.
  void set_fill(int owner, std::optional<std::uint8_t> fill);
  void set_accepting(int owner, bool accepting);

  // While an owner is held its frees are put off, so its segments can be worked on without a lock.
  void hold(int owner);
  void resume(int owner);

  // Each of these skips segments that are already in the state it asks for.
  void map(const std::vector<Address>& held);
  void unmap(const std::vector<Address>& held);
  void release(const std::vector<Address>& held);

  std::vector<SegmentInfo> list(int owner);
  std::optional<SegmentInfo> find(Address address);
  std::uint64_t bytes_allocated(int owner);

  // The two halves of the hook. `allocate` gives null if there is no room or the owner sleeps;
  // `free` gives false for an address that is not ours.
  void* allocate(int owner, std::size_t size, int device) noexcept;
  bool free(void* pointer) noexcept;

 private:
  struct Segment {
    Mapping mapping;
    std::size_t requested = 0;
    std::uint64_t serial = 0;
    int owner = kNoOwner;
    bool freed = false;
    bool half_released = false;
    std::atomic<bool> mapped{false};
    std::atomic<bool> backed{false};

    void map();
    void unmap();
    void release();
    void destroy() noexcept;
    SegmentInfo describe() const;
  };
  struct Owner {
    bool open = false;
    bool accepting = false;
    bool held = false;
    std::optional<std::uint8_t> fill;
    std::uint64_t bytes_allocated = 0;
  };
  using Segments = std::map<Address, Segment>;

  SegmentTable();
  Segment& at(Address address);
  Stream scrub_stream(int device);

  std::mutex mutex_;
  Segments segments_;
  std::array<Owner, kMaxOwners> owners_;
  std::map<int, Stream> scrub_streams_;
  std::uint64_t last_serial_ = 0;
};

// The functions that torch's pluggable allocators call.
using AllocateHook = void* (*)(std::size_t size, int device, void* stream);
AllocateHook allocate_hook(int owner);
void free_hook(void* pointer, std::size_t size, int device, void* stream);

}  // namespace hwsafe
