#include "core/segments.h"

#include <pthread.h>

#include <limits>
#include <utility>

#include "core/error.h"
#include "core/process.h"

namespace hwsafe {

SegmentTable& SegmentTable::instance() {
  // Leaked, because tensors outlive static destructors.
  static auto* table = new SegmentTable;
  return *table;
}

SegmentTable::SegmentTable() {
  // A child forked while another thread holds the lock could never free a tensor.
  auto unlock = [] { instance().mutex_.unlock(); };
  if (pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock) != 0) throw std::bad_alloc();
}

int SegmentTable::open() {
  std::lock_guard lock(mutex_);
  for (int owner = 0; owner < kMaxOwners; ++owner) {
    if (!owners_[owner].open) {
      owners_[owner] = Owner{};
      owners_[owner].open = owners_[owner].accepting = true;
      return owner;
    }
  }
  fail(Fault::kValue, "safe_map: ", kMaxOwners,
       " regions are open, counting each once per device, which is the limit; close one");
}

void SegmentTable::close(int owner) {
  std::lock_guard lock(mutex_);
  owners_.at(owner) = Owner{};
  for (auto& [address, segment] : segments_) {
    if (segment.owner == owner) segment.owner = kNoOwner;
  }
}

void SegmentTable::set_fill(int owner, std::optional<std::uint8_t> fill) {
  std::lock_guard lock(mutex_);
  owners_.at(owner).fill = fill;
}

void SegmentTable::set_accepting(int owner, bool accepting) {
  std::lock_guard lock(mutex_);
  owners_.at(owner).accepting = accepting;
}

void SegmentTable::hold(int owner) {
  std::lock_guard lock(mutex_);
  owners_.at(owner).held = true;
}

void SegmentTable::resume(int owner) {
  std::vector<Segments::node_type> freed;
  {
    std::lock_guard lock(mutex_);
    owners_.at(owner).held = false;
    for (auto next = segments_.begin(); next != segments_.end();) {
      auto entry = next++;
      if (entry->second.owner == owner && entry->second.freed) {
        freed.push_back(segments_.extract(entry));
      }
    }
  }
  for (auto& node : freed) node.mapped().destroy();
}

void SegmentTable::map(const std::vector<Address>& held) {
  for (Address address : held) at(address).map();
}

void SegmentTable::unmap(const std::vector<Address>& held) {
  for (Address address : held) at(address).unmap();
}

void SegmentTable::release(const std::vector<Address>& held) {
  for (Address address : held) at(address).release();
}

std::vector<SegmentInfo> SegmentTable::list(int owner) {
  std::lock_guard lock(mutex_);
  std::vector<SegmentInfo> found;
  for (const auto& [address, segment] : segments_) {
    if (segment.owner == owner) found.push_back(segment.describe());
  }
  return found;
}

std::optional<SegmentInfo> SegmentTable::find(Address address) {
  std::lock_guard lock(mutex_);
  auto above = segments_.upper_bound(address);
  if (above == segments_.begin()) return std::nullopt;
  const Segment& segment = std::prev(above)->second;
  if (address - segment.mapping.address >= segment.mapping.size) return std::nullopt;
  return segment.describe();
}

std::uint64_t SegmentTable::bytes_allocated(int owner) {
  std::lock_guard lock(mutex_);
  return owners_.at(owner).bytes_allocated;
}

void* SegmentTable::allocate(int owner, std::size_t size, int device) noexcept {
  std::unique_lock lock(mutex_);
  const Owner state = owners_[owner];
  lock.unlock();
  if (!state.accepting || size > std::numeric_limits<std::size_t>::max() / 2) return nullptr;

  Segment fresh;
  try {
    const std::size_t page = driver::granularity(device);
    fresh.mapping.device = device;
    fresh.mapping.size = (size + page - 1) / page * page;
    driver::reserve(fresh.mapping);
    fresh.map();
    if (state.fill) {
      const Stream stream = scrub_stream(device);
      driver::set_bytes(fresh.mapping.address, *state.fill, fresh.mapping.size, stream);
      driver::wait(stream);
    }
    lock.lock();
    Segment& segment = segments_[fresh.mapping.address];
    segment.mapping = std::move(fresh.mapping);
    segment.requested = size;
    segment.serial = ++last_serial_;
    segment.owner = owner;
    segment.mapped = segment.backed = true;
    owners_[owner].bytes_allocated += segment.mapping.size;
    return reinterpret_cast<void*>(segment.mapping.address);
  } catch (const Error& error) {
    // Torch reports any null as a lack of memory, which would hide another cause.
    if (error.fault() != Fault::kOutOfMemory) report_failure([] { throw; });
  } catch (const std::bad_alloc&) {
  }
  if (fresh.mapping.address) fresh.destroy();
  return nullptr;
}

bool SegmentTable::free(void* pointer) noexcept {
  std::unique_lock lock(mutex_);
  auto entry = segments_.find(reinterpret_cast<Address>(pointer));
  if (entry == segments_.end()) return false;
  Segment& segment = entry->second;
  if (segment.owner != kNoOwner && owners_[segment.owner].held) {
    segment.freed = true;
    return true;
  }
  auto node = segments_.extract(entry);
  lock.unlock();
  node.mapped().destroy();
  return true;
}

SegmentTable::Segment& SegmentTable::at(Address address) {
  std::lock_guard lock(mutex_);
  return segments_.at(address);
}

Stream SegmentTable::scrub_stream(int device) {
  std::lock_guard lock(mutex_);
  auto known = scrub_streams_.find(device);
  if (known != scrub_streams_.end()) return known->second;
  return scrub_streams_.emplace(device, driver::create_stream(device)).first->second;
}

void SegmentTable::Segment::map() {
  if (half_released) release();
  if (!backed) driver::create(mapping);
  backed = true;
  if (!mapped) driver::map(mapping);
  mapped = true;
}

void SegmentTable::Segment::unmap() {
  if (mapped) driver::unmap(mapping);
  mapped = false;
}

void SegmentTable::Segment::release() {
  unmap();
  half_released = true;
  if (backed) driver::release(mapping);
  backed = half_released = false;
}

void SegmentTable::Segment::destroy() noexcept {
  if (process::exiting) return;
  give_back([&] {
    // Unlike a plain free, unmapping does not wait for kernels that still use the memory.
    if (mapped) driver::wait_for_device(mapping.device);
    mapping.last_release = true;
    release();
    driver::unreserve(mapping);
  });
}

SegmentInfo SegmentTable::Segment::describe() const {
  return {mapping.address, mapping.size, requested, serial, owner, mapped, backed};
}

namespace {

template <int kOwner>
void* allocate_for(std::size_t size, int device, void* /*stream*/) {
  return SegmentTable::instance().allocate(kOwner, size, device);
}

template <int... kOwners>
constexpr std::array<AllocateHook, kMaxOwners> make_hooks(std::integer_sequence<int, kOwners...>) {
  return {&allocate_for<kOwners>...};
}

}  // namespace

AllocateHook allocate_hook(int owner) {
  static constexpr auto hooks = make_hooks(std::make_integer_sequence<int, kMaxOwners>());
  return hooks.at(owner);
}

void free_hook(void* pointer, std::size_t /*size*/, int /*device*/, void* /*stream*/) {
  SegmentTable::instance().free(pointer);
}

}  // namespace hwsafe
