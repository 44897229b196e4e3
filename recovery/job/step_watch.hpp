#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <utility>

#include "regroup/types.hpp"

namespace regroup {

/// Detects a training thread that is stuck in a step and calls no operation. If all ranks hang like
/// that, no operation times out. The training thread only updates atomics, and never reads a clock.
class StepWatch {
 public:
  explicit StepWatch(Duration limit) : limit_(limit) {}

  // For the training thread.
  void begin_step() noexcept {
    ++attempts_;
    is_in_step_ = true;
  }
  void end_step() noexcept { is_in_step_ = false; }

  /// For the heartbeat thread. `operations` counts those that the member has called so far. The
  /// process's first step never counts as stuck, since it may compile kernels for any length of
  /// time. A later step is stuck once it has stalled for longer than both the limit and four times
  /// the longest earlier stall.
  bool is_stuck(std::uint64_t operations) {
    const auto now = std::chrono::steady_clock::now();
    // A long gap between two calls means that the whole process was paused, as by Ctrl-Z. So a gap
    // counts for an eighth of the limit at most.
    stalled_ += std::min(now - std::exchange(checked_at_, now), limit_ / 8);
    const std::uint64_t attempts = attempts_;
    if (!is_in_step_ || attempts + operations != progress_) {
      if (attempts > 2) longest_ = std::max(longest_, stalled_);
      progress_ = attempts + operations;
      stalled_ = {};
    }
    return attempts > 1 && stalled_ > std::max(limit_, 4 * longest_);
  }

 private:
  const Duration limit_;
  std::atomic<std::uint64_t> attempts_ = 0;
  std::atomic<bool> is_in_step_ = false;

  // Only the heartbeat thread uses these.
  std::uint64_t progress_ = 0;
  std::chrono::steady_clock::time_point checked_at_ = std::chrono::steady_clock::now();
  Duration stalled_{};
  Duration longest_{};
};

}  // namespace regroup
