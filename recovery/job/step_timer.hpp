#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "recovery/protocol/messages.hpp"
#include "src/base/stopwatch.hpp"

namespace regroup {

/// Times the phases of some of a member's steps, so that the coordinator can find stragglers.
///
/// The ranks agree in each vote whether to time the next step. After a timed step the timer *rests*
/// for long enough that the cost of timing is negligible. It is for the training thread, except for
/// take_timings().
class StepTimer {
 public:
  using PhaseHook = std::function<void(std::size_t phase, Duration elapsed)>;

  const std::shared_ptr<Stopwatch>& stopwatch() const noexcept { return stopwatch_; }

  /// For this member's ballot. The next step is timed only if no rank is resting.
  bool is_resting() const noexcept { return std::chrono::steady_clock::now() < rests_until_; }
  void time_next_step(bool is_agreed) noexcept { is_next_agreed_ = is_agreed; }

  /// Begins an attempt at a step. `timing` identifies the step, and has no times yet.
  void begin_attempt(const protocol::StepTiming& timing);
  /// Call it for each of StepTiming::phases. The last call queues the timing for take_timings().
  void end_phase() {
    if (is_running_) record_phase();
  }
  void end_attempt() noexcept {
    if (std::exchange(is_running_, false)) stopwatch_->stop();
  }

  /// From now on every step is measured, and `hook` runs as the last part of each phase.
  void before_phase_end(PhaseHook hook) { hook_ = std::move(hook); }

  /// Returns the step timings since the last call. Any thread.
  std::vector<protocol::StepTiming> take_timings();

 private:
  void record_phase();

  const std::shared_ptr<Stopwatch> stopwatch_ = std::make_shared<Stopwatch>();
  bool is_next_agreed_ = false;
  std::chrono::steady_clock::time_point rests_until_;
  PhaseHook hook_;

  // The current attempt.
  protocol::StepTiming timing_;
  bool is_agreed_ = false;  ///< All ranks time it, so its timing goes to the coordinator.
  bool is_running_ = false;
  std::size_t phase_ = 0;
  Duration phase_began_{};

  std::mutex mutex_;  ///< Guards `timings_`.
  std::vector<protocol::StepTiming> timings_;
};

}  // namespace regroup
