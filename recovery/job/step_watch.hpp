#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <utility>

#include "regroup/types.hpp"

namespace regroup {

/// Tells whether the training thread is stuck in a step. It costs that thread no look at a clock.
class StepWatch {
 public:
  explicit StepWatch(Duration limit) : limit_(limit) {}

  // For the training thread.
  void begin_step() noexcept {
    ++attempts_;
    is_in_step_ = true;
  }
  void end_step() noexcept { is_in_step_ = false; }

  /// For the heartbeat thread, with the number of operations so far. A process's first step may
  /// compile for any time, and its later ones may take a few times as long as any before.
  bool is_stuck(std::uint64_t operations) {
    const auto now = std::chrono::steady_clock::now();
    // A longer gap is a pause of the whole process, as by Ctrl-Z.
    stalled_ += std::min(now - std::exchange(looked_at_, now), limit_ / 8);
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

  std::uint64_t progress_ = 0;
  std::chrono::steady_clock::time_point looked_at_ = std::chrono::steady_clock::now();
  Duration stalled_{};
  Duration longest_{};
};

}  // namespace regroup
