// Reserved address ranges.
//
// Some ROCm releases keep released memory until its address range is freed. There a sleeping
// segment's range is freed and at once reserved again, and anything in the process may take it in
// between. Such a range is vacated: still the segment's, but not reserved.
#pragma once

#include <atomic>

#include "core/driver.h"

namespace hwsafe::hip::addresses {

// Whether `recycle` does anything. Python decides.
inline std::atomic<bool> recycling{false};

// Never overlaps a vacated range.
Address reserve(std::size_t size);
void free(const Mapping& mapping);

// Losing the range is not an error yet: the memory is back, and the range may be free by the wake.
void recycle(const Mapping& mapping);

// Reserves the range again if it is vacated, or throws.
void reclaim(const Mapping& mapping);

}  // namespace hwsafe::hip::addresses
