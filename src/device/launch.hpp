#pragma once

#include "src/device/kernel_bodies.hpp"
#include "src/device/memory.hpp"
#include "src/device/runtime.hpp"

namespace regroup::device {

/// The handles of all kernels, which are loaded together on first use. Any thread may use it.
struct KernelTable {
  static const KernelTable& load() {
    static const KernelTable table;
    return table;
  }

#define REGROUP_ENTRY(Name)                                        \
  const void* of(const Name& /*kernel*/) const { return Name##_; } \
  const void* const Name##_ = runtime::find_kernel("regroup_" #Name);
  REGROUP_KERNELS(REGROUP_ENTRY)
#undef REGROUP_ENTRY
};

/// Puts one of the kernels of "src/device/kernel_bodies.hpp" on `stream`.
template <class Kernel>
void launch(const Kernel& kernel, CudaStream stream) {
  if (kernel.threads() == 0) return;
  runtime::launch(KernelTable::load().of(kernel), kernel.threads(), &kernel, route(stream));
}

}  // namespace regroup::device
