// What the shared kernels need from HIP.
#pragma once

#include <hip/hip_runtime.h>

#include <type_traits>

#include "core/driver.h"
#include "hip/api.h"
#include "kernels/portable.h"

// Marks a large kernel argument that is indexed where it lies. AMD's compiler needs no telling.
#ifdef __HIP_PLATFORM_NVIDIA__
#define HWSAFE_IN_PLACE const __grid_constant__
#else
#define HWSAFE_IN_PLACE const
#endif

namespace hwsafe::kernels {

__device__ inline Vector load_streaming(const Vector* source) {
#ifdef __HIP_PLATFORM_NVIDIA__
  const ulonglong2 words = __ldcs(reinterpret_cast<const ulonglong2*>(source));
#else
  using Words = uint64_t __attribute__((ext_vector_type(2)));
  const Words words = __builtin_nontemporal_load(reinterpret_cast<const Words*>(source));
#endif
  return {words.x, words.y};
}

// Asking for the attributes defeats lazy loading.
template <auto kKernel>
void load(int device) {
  const hip::BesideCapture scope(device);
  hipFuncAttributes attributes;
  const hipError_t result =
      hipFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kKernel));
  if (result != hipSuccess) {
    hip::raise("loading a kernel", result, "; build hwsafe with this GPU in PYTORCH_ROCM_ARCH");
  }
}

template <auto kKernel, class... Arguments>
void launch(Stream stream, dim3 grid, const Arguments&... arguments) {
  static_assert(std::is_same_v<decltype(kKernel), void (*)(Arguments...)>);
  const hip::OnDevice scope(stream.device);
  void* pointers[] = {const_cast<Arguments*>(&arguments)...};
  HWSAFE_HIP(hipLaunchKernel, reinterpret_cast<const void*>(kKernel), grid, dim3(kLanes), pointers,
             0, static_cast<hipStream_t>(stream.handle));
}

}  // namespace hwsafe::kernels
