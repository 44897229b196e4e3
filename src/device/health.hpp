#pragma once

#include <atomic>
#include <functional>
#include <thread>

#include "src/device/errors.hpp"

namespace regroup::device {

/// Whether this process has used a CUDA device through Regroup. Loads nothing.
bool in_use() noexcept;

/// Watches NVML's ECC, Xid and row-remap events for the device in use. It starts the thread
/// "regroup-health", which calls `found` for each event. If NVML is absent, it logs that once and
/// reports nothing.
class HealthWatch {
 public:
  explicit HealthWatch(std::function<void(const Finding&)> found);
  ~HealthWatch();

 private:
  std::atomic<bool> stop_ = false;
  std::thread thread_;
};

}  // namespace regroup::device
