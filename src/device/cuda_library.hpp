#pragma once

#include <cuda.h>

namespace regroup::device {

#define REGROUP_CUDA_FUNCTIONS(X) \
  X(cuCtxGetCurrent)              \
  X(cuCtxGetDevice)               \
  X(cuCtxGetStreamPriorityRange)  \
  X(cuCtxSetCurrent)              \
  X(cuDeviceGetCount)             \
  X(cuDeviceGetPCIBusId)          \
  X(cuDevicePrimaryCtxRetain)     \
  X(cuEventCreate)                \
  X(cuEventQuery)                 \
  X(cuEventRecord)                \
  X(cuGetErrorString)             \
  X(cuInit)                       \
  X(cuKernelGetFunction)          \
  X(cuLaunchKernel)               \
  X(cuLibraryGetKernel)           \
  X(cuLibraryLoadData)            \
  X(cuMemAlloc)                   \
  X(cuMemAllocAsync)              \
  X(cuMemFree)                    \
  X(cuMemFreeAsync)               \
  X(cuMemHostAlloc)               \
  X(cuMemcpyAsync)                \
  X(cuMemsetD8Async)              \
  X(cuPointerGetAttributes)       \
  X(cuStreamCreateWithPriority)   \
  X(cuStreamIsCapturing)          \
  X(cuStreamQuery)                \
  X(cuStreamWaitEvent)            \
  X(cuThreadExchangeStreamCaptureMode)

/// The CUDA driver's entry points. Unlike the runtime, the driver has one file name in all versions
/// of CUDA, so one build works beside any PyTorch. The library is loaded at run time and never
/// linked, so a host-only job runs without it. Any thread may use the table.
struct CudaLibrary {
  /// Loads the library on the first call. Throws UsageError.
  static const CudaLibrary& load();

#define REGROUP_DECLARE(name) decltype(&::name) name = nullptr;  // NOLINT(*-macro-parentheses)
  REGROUP_CUDA_FUNCTIONS(REGROUP_DECLARE)
#undef REGROUP_DECLARE
};

}  // namespace regroup::device
