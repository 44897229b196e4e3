#pragma once

#include <functional>
#include <memory>
#include <string>

#include "src/device/errors.hpp"

namespace regroup::device {

/// Whether this process has used a CUDA device through Regroup. Loads nothing.
bool in_use() noexcept;

/// Watches NVML's ECC, Xid and row-remap events for the device in use, on a thread of its own.
/// Where NVML is absent it says so once, and reports nothing.
class HealthWatch {
 public:
  explicit HealthWatch(std::function<void(const Finding&)> found);
  ~HealthWatch();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace regroup::device
