// Torch has no pluggable allocator for the CPU, but libc10 exports the function that replaces its
// CPU allocator. The two types that this takes are declared here by layout, so that nothing links
// libtorch, and the layout is checked before they are used.
#include "host/cpu_allocator.h"

#include <dlfcn.h>

#include <cstdint>
#include <cstring>
#include <memory>

#include "core/error.h"
#include "core/segments.h"

namespace hwsafe::host {

using Deleter = void (*)(void*);

// c10::DataPtr.
struct DataPtr {
  void* data;
  std::unique_ptr<void, Deleter> context;
  std::int8_t device_type = 0;
  std::int8_t device_index = -1;
};

// c10::Allocator. It has external linkage, or the compiler could assume that ours is the only one.
struct Allocator {
  virtual ~Allocator() = default;
  virtual DataPtr allocate(std::size_t size) = 0;
  virtual bool is_simple_data_ptr(const DataPtr& pointer) const = 0;
  virtual Deleter raw_deleter() const = 0;
  virtual void copy_data(void* target, const void* source, std::size_t size) const = 0;
};

namespace {

thread_local int current_owner = kNoOwner;
Allocator* original = nullptr;

void free_either(void* pointer) {
  if (!SegmentTable::instance().free(pointer)) original->raw_deleter()(pointer);
}

struct RoutingAllocator final : Allocator {
  DataPtr allocate(std::size_t size) override {
    if (current_owner == kNoOwner || size == 0) return original->allocate(size);
    void* data = SegmentTable::instance().allocate(current_owner, size, 0);
    if (!data) fail(Fault::kOutOfMemory, "safe_map: out of memory: cannot map ", size, " bytes");
    return {data, {data, &free_either}};
  }
  bool is_simple_data_ptr(const DataPtr& pointer) const override {
    return original->is_simple_data_ptr(pointer);
  }
  Deleter raw_deleter() const override { return &free_either; }
  void copy_data(void* target, const void* source, std::size_t size) const override {
    std::memcpy(target, source, size);
  }
};

[[noreturn]] void refuse(const char* reason) {
  fail(Fault::kDriver, "safe_map: cannot capture CPU allocations in this torch: ", reason,
       "; use a torch release that this hwsafe supports");
}

void install(const char* c10_path) {
  void* c10 = dlopen(c10_path, RTLD_NOW | RTLD_NOLOAD);
  if (!c10) refuse(dlerror());
  const auto find = [&](const char* name) {
    void* symbol = dlsym(c10, name);
    if (!symbol) refuse(dlerror());
    return symbol;
  };
  const auto get = reinterpret_cast<Allocator* (*)()>(find("_ZN3c1015GetCPUAllocatorEv"));
  const auto set = reinterpret_cast<void (*)(Allocator*, std::uint8_t)>(
      find("_ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh"));

  // Two destructors and `allocate` come before this inherited method in the virtual table.
  original = get();
  if ((*reinterpret_cast<void***>(original))[3] !=
      find("_ZNK3c109Allocator18is_simple_data_ptrERKNS_7DataPtrE")) {
    refuse("c10::Allocator has another layout");
  }
  auto* routing = new RoutingAllocator;  // Leaked: storages point to it.
  set(routing, 0);
  if (get() != routing) refuse("another library has replaced the allocator");
}

}  // namespace

void route_cpu_allocations(int owner, const char* c10_path) {
  [[maybe_unused]] static const bool installed = (install(c10_path), true);
  current_owner = owner;
}

}  // namespace hwsafe::host
