#pragma once

#include <cuda_runtime_api.h>

namespace regroup::device {

#define REGROUP_CUDA_FUNCTIONS(X) \
  X(cudaDeviceGetPCIBusId)        \
  X(cudaEventCreateWithFlags)     \
  X(cudaEventQuery)               \
  X(cudaEventRecord)              \
  X(cudaFree)                     \
  X(cudaFreeAsync)                \
  X(cudaFuncGetAttributes)        \
  X(cudaGetDevice)                \
  X(cudaGetDeviceCount)           \
  X(cudaGetErrorString)           \
  X(cudaGetLastError)             \
  X(cudaHostAlloc)                \
  X(cudaLaunchKernel)             \
  X(cudaLibraryGetKernel)         \
  X(cudaLibraryLoadData)          \
  X(cudaMalloc)                   \
  X(cudaMallocAsync)              \
  X(cudaMemcpyAsync)              \
  X(cudaMemsetAsync)              \
  X(cudaPointerGetAttributes)     \
  X(cudaSetDevice)                \
  X(cudaStreamCreateWithFlags)    \
  X(cudaStreamIsCapturing)        \
  X(cudaStreamQuery)              \
  X(cudaStreamWaitEvent)          \
  X(cudaThreadExchangeStreamCaptureMode)

/// The CUDA runtime's entry points. The library is loaded at run time and never linked, so a
/// host-only job runs without it. Any thread may use the table.
struct CudaLibrary {
  /// Loads the library on the first call. Loading needs no driver. Throws UsageError.
  static const CudaLibrary& load();

#define REGROUP_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(*-macro-parentheses)
  REGROUP_CUDA_FUNCTIONS(REGROUP_DECLARE)
#undef REGROUP_DECLARE
};

}  // namespace regroup::device
