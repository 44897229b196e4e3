#pragma once

#include <atomic>

namespace regroup {

/// While it lives, SIGTERM and SIGUSR1 set a flag, which any thread may read, and then run the
/// program's own handlers. A forked child has the signals as the program had them.
class LeaveSignals {
 public:
  LeaveSignals() = default;
  LeaveSignals(const LeaveSignals&) = delete;
  LeaveSignals& operator=(const LeaveSignals&) = delete;
  ~LeaveSignals();

  /// Call it again if the program may have installed a handler since.
  void install();

  bool is_installed() const noexcept { return is_installed_; }
  bool received() const noexcept;

 private:
  std::atomic<bool> is_installed_ = false;
};

}  // namespace regroup
