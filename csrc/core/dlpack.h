// The few DLPack 1.x structures through which tensors are read, declared here so that the build
// needs no torch.
#pragma once

#include <cstdint>

namespace hwsafe::dlpack {

inline constexpr int kCpu = 1;

inline constexpr std::uint8_t kInt = 0;
inline constexpr std::uint8_t kComplex = 5;

struct Device {
  std::int32_t type;
  std::int32_t index;
};

struct DataType {
  std::uint8_t code;
  std::uint8_t bits;
  std::uint16_t lanes;
};

struct Tensor {
  void* data;
  Device device;
  std::int32_t ndim;
  DataType dtype;
  std::int64_t* shape;
  std::int64_t* strides;  // In elements.
  std::uint64_t byte_offset;
};

struct ExchangeTable {
  std::uint32_t major, minor;
  void* earlier_version;
  void* owning_functions[3];
  // Borrows a view. Returns non-zero with a Python exception set.
  int (*view)(void* object, Tensor* out);
};

}  // namespace hwsafe::dlpack
