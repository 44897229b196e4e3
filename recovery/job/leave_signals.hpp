#pragma once

#include <atomic>

namespace regroup {

/// Takes SIGTERM and SIGUSR1 as a request to leave the job. From install() until this object is
/// destroyed, either signal sets a flag, which any thread may read, and then runs the program's own
/// handler. In a forked child, the signals act as they would without Regroup.
class LeaveSignals {
 public:
  LeaveSignals() = default;
  LeaveSignals(const LeaveSignals&) = delete;
  LeaveSignals& operator=(const LeaveSignals&) = delete;
  ~LeaveSignals();

  /// Installs the handlers. Call it again if the program may have replaced one of them since.
  void install();

  bool is_installed() const noexcept { return is_installed_; }
  bool received() const noexcept;

 private:
  std::atomic<bool> is_installed_ = false;
};

}  // namespace regroup
