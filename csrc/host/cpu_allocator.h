#pragma once

namespace hwsafe::host {

// Sends the CPU tensors that this thread allocates to `owner`, or back to torch for kNoOwner.
// `c10_path` names torch's own libc10, which is already loaded.
void route_cpu_allocations(int owner, const char* c10_path);

}  // namespace hwsafe::host
