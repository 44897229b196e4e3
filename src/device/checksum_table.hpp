#pragma once

#include <vector>

#include "src/device/checksum_kernel.hpp"
#include "src/device/memory.hpp"

namespace regroup::device {

/// Computes or compares the checksums of any number of arrays on one CUDA stream, in one launch.
/// The checksums stay on the device, and nothing waits unless the arrays differ from the last
/// call's. One thread at a time. It throws as the functions of "src/device/memory.hpp" do.
class ChecksumTable {
 public:
  explicit ChecksumTable(CudaStream stream) : stream_(stream) { clear(); }

  /// Both fill in ChecksumArray::first_block themselves.
  void store(std::vector<ChecksumArray> arrays) { run(std::move(arrays), nullptr); }
  void compare(std::vector<ChecksumArray> arrays) { run(std::move(arrays), flag()); }

  /// Whether a comparison since clear() has found a difference. It does not wait, so the answer is
  /// final only once the stream has drained.
  bool differs() const noexcept { return __atomic_load_n(flag(), __ATOMIC_RELAXED) != 0; }
  void clear() noexcept { __atomic_store_n(flag(), 0, __ATOMIC_RELAXED); }

 private:
  std::int32_t* flag() const noexcept { return flag_.data<std::int32_t>(); }
  void run(std::vector<ChecksumArray> arrays, std::int32_t* differs);

  const CudaStream stream_;
  const Pinned flag_{sizeof(std::int32_t)};
  std::vector<ChecksumArray> arrays_;  // What `table_` holds.
  // It is not freed in stream order, since the program may destroy its stream before the job.
  Allocation table_;
};

}  // namespace regroup::device
