// What the shared kernels need from CUDA.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "core/driver.h"
#include "cuda/api.h"
#include "kernels/portable.h"

// Marks a large kernel argument that is indexed where it lies, not copied to each thread.
#define HWSAFE_IN_PLACE const __grid_constant__

namespace hwsafe::kernels {

__device__ inline Vector load_streaming(const Vector* source) {
  const ulonglong2 words = __ldcs(reinterpret_cast<const ulonglong2*>(source));
  return {words.x, words.y};
}

template <auto kKernel>
CUfunction load(int device) {
  static std::atomic<CUfunction> functions[cuda::kMaxDevices];
  if (device < cuda::kMaxDevices && functions[device]) return functions[device];
  const cuda::BesideCapture scope(device);
  CUfunction function;
  cudaFuncAttributes attributes;
  // Asking for the attributes defeats lazy loading.
  cudaError_t status = cudaFuncGetAttributes(&attributes, kKernel);
  if (status == cudaSuccess) {
    status = cudaGetFuncBySymbol(&function, reinterpret_cast<const void*>(kKernel));
  }
  if (status != cudaSuccess) {
    fail(status == cudaErrorMemoryAllocation ? Fault::kOutOfMemory : Fault::kDriver,
         "loading a kernel failed: ", cudaGetErrorString(status),
         "; hwsafe must be built for this GPU, with a CUDA toolkit that the driver supports");
  }
  return functions[device] = function;
}

// The driver's launch is used directly: the runtime's adds a lookup to every call.
template <auto kKernel, class... Arguments>
void launch(Stream stream, dim3 grid, const Arguments&... arguments) {
  static_assert(std::is_same_v<decltype(kKernel), void (*)(Arguments...)>);
  const cuda::OnDevice scope(stream.device);
  void* pointers[] = {const_cast<Arguments*>(&arguments)...};
  HWSAFE_CU(cuLaunchKernel, load<kKernel>(stream.device), grid.x, grid.y, 1, kLanes, 1, 1, 0,
            static_cast<CUstream>(stream.handle), pointers, nullptr);
}

}  // namespace hwsafe::kernels
