// The entry points of the kernels in "src/device/kernel_bodies.hpp". runtime::find_kernel() looks
// them up by name.

#include "src/device/kernel_bodies.hpp"

using regroup::device::block_threads;

#define REGROUP_DEFINE(Name)                                       \
  extern "C" __global__ void __launch_bounds__(block_threads)      \
      regroup_##Name(const regroup::device::Name kernel) {         \
    kernel(std::size_t{blockIdx.x} * block_threads + threadIdx.x); \
  }
REGROUP_KERNELS(REGROUP_DEFINE)
