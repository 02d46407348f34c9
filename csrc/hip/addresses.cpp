#include "hip/addresses.h"

#include <ios>
#include <map>
#include <mutex>

#include "hip/api.h"

namespace hwsafe::hip::addresses {
namespace {

// Held from the free to the reserve, so that hwsafe's own threads never take a range.
std::mutex mutex;
std::map<Address, std::size_t> vacated;

// The address is only a hint. No alignment is asked for, since ROCm may call that out of memory.
Address reserve_near(Address hint, std::size_t size) {
  hipDeviceptr_t address{};
  HWSAFE_HIP(hipMemAddressReserve, &address, size, 0, hipDeviceptr_t(hint), 0);
  return Address(address);
}

void free_range(Address address, std::size_t size) {
  HWSAFE_HIP(hipMemAddressFree, hipDeviceptr_t(address), size);
}

// A reservation that is of no use, freed on leaving the scope.
struct Unwanted {
  Address address;
  std::size_t size;

  ~Unwanted() {
    report_failure([&] { free_range(address, size); });
  }
};

bool overlaps_vacated(Address address, std::size_t size) {
  const auto above = vacated.lower_bound(address + size);
  if (above == vacated.begin()) return false;
  const auto& [start, length] = *std::prev(above);
  return start + length > address;
}

Address reserve_elsewhere(std::size_t size) {
  const Address address = reserve_near(0, size);
  if (!overlaps_vacated(address, size)) return address;
  const Unwanted in_the_way{address, size};
  return reserve_elsewhere(size);
}

void reserve_again(const Mapping& mapping) {
  const Address address = reserve_near(mapping.address, mapping.size);
  if (address != mapping.address) {
    const Unwanted stray{address, mapping.size};
    fail(Fault::kDriver, "the ", mapping.size, " bytes at 0x", std::hex, mapping.address,
         " were taken by something else while sleep had them freed, and their region cannot wake "
         "until they are free again; Region.read still gives its backed-up tensors");
  }
  vacated.erase(address);
}

}  // namespace

Address reserve(std::size_t size) {
  const std::lock_guard lock(mutex);
  return reserve_elsewhere(size);
}

void free(const Mapping& mapping) {
  const std::lock_guard lock(mutex);
  // Freeing a range that is not ours would crash ROCm, or free its new owner's.
  if (!vacated.erase(mapping.address)) free_range(mapping.address, mapping.size);
}

void recycle(const Mapping& mapping) {
  if (!recycling) return;
  const std::lock_guard lock(mutex);
  free_range(mapping.address, mapping.size);
  vacated.emplace(mapping.address, mapping.size);
  report_failure([&] { reserve_again(mapping); });
}

void reclaim(const Mapping& mapping) {
  const std::lock_guard lock(mutex);
  if (vacated.count(mapping.address)) reserve_again(mapping);
}

}  // namespace hwsafe::hip::addresses
