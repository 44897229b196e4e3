#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <string_view>

#include "regroup/errors.hpp"

namespace regroup {

/// Holds the first fault of a generation until a recovery opens the next generation. It also holds,
/// permanently, the reason why this member has ended. Faults are stored as values, and only check()
/// throws. Any thread.
class FaultLatch {
 public:
  /// Sets the function that wakes waiting threads when the latch trips, or clears it if `wake` is
  /// null. The function runs under the latch's mutex, so it must be brief and must not use the
  /// latch.
  void on_trip(std::function<void()> wake);

  /// Ignored if a fault is already held, or `fault` is of an earlier generation.
  void raise(Fault fault);

  /// Ends this member. Only the first call counts, and an end takes precedence over any fault.
  void end(const Terminated& end);

  /// Begins `generation`. Clears the fault, unless it already belongs to `generation` or a later
  /// one.
  void open(Generation generation);

  bool tripped() const noexcept { return tripped_.load(std::memory_order_acquire); }
  std::optional<Fault> fault() const;
  std::optional<Terminated> ending() const;

  /// Throws Terminated or StepAborted if the latch has tripped. The arguments name the operation
  /// that the caller is in, for the message.
  void check(std::string_view group = {}, std::string_view operation = {}) const;

 private:
  void trip();

  mutable std::mutex mutex_;  // Guards all fields. `tripped_` is also read without it.
  std::atomic<bool> tripped_ = false;
  Generation generation_ = 0;
  std::optional<Fault> fault_;
  std::optional<Terminated> end_;
  std::function<void()> wake_;
};

}  // namespace regroup
