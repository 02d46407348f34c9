// ROCm limits the size of one handle, so a range is backed by several.
#pragma once

#include <algorithm>
#include <vector>

#include "core/driver.h"

namespace hwsafe::hip {

inline constexpr std::size_t kChunkBytes = std::size_t{256} << 20;

struct Chunk {
  Address address;
  std::size_t size;
};

// Cuts fall on multiples of kChunkBytes in the address space, not in the range, so any part of a
// segment is cut where its handles meet without knowing the segment.
inline std::vector<Chunk> chunks(Address address, std::size_t size) {
  std::vector<Chunk> cut;
  for (const Address end = address + size; address < end; address += cut.back().size) {
    cut.push_back({address, std::min(end - address, kChunkBytes - address % kChunkBytes)});
  }
  return cut;
}

}  // namespace hwsafe::hip
