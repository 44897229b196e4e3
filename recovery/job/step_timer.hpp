#pragma once

#include <array>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "recovery/protocol/messages.hpp"
#include "src/base/stopwatch.hpp"
#include "src/failpoint/injection.hpp"

namespace regroup {

/// Times some of a member's steps, for the coordinator to find stragglers by. The ranks agree in
/// each vote whether to time the next step, and rest long enough that it costs them nothing.
class StepTimer {
 public:
  /// Lasts for one attempt at a step, on the training thread.
  class Attempt {
   public:
    /// `lap` has no times yet.
    Attempt(StepTimer& timer, const protocol::StepTiming& lap);
    Attempt(const Attempt&) = delete;
    Attempt& operator=(const Attempt&) = delete;
    ~Attempt();

    /// Call for each of StepTiming::phases. The last one files the lap.
    void end_phase() {
      if (timed_) take_time();
    }

   private:
    void take_time();

    StepTimer& step_timer_;
    protocol::StepTiming lap_;
    const bool agreed_;
    const bool timed_;
    std::size_t phase_ = 0;
    Duration phase_began_{};
  };

  const std::shared_ptr<Stopwatch>& stopwatch() const noexcept { return stopwatch_; }

  /// This member's ballot, and the vote's outcome.
  bool is_resting() const noexcept { return std::chrono::steady_clock::now() < rests_until_; }
  void time_next_step(bool agreed) noexcept { agreed_ = agreed; }

  /// Stretches every later step, as the injection says.
  void slow_down(const Injection& injection);

  /// The laps since the last call. Any thread.
  std::vector<protocol::StepTiming> take_timings();

 private:
  const std::shared_ptr<Stopwatch> stopwatch_ = std::make_shared<Stopwatch>();
  bool agreed_ = false;
  std::chrono::steady_clock::time_point rests_until_;
  std::optional<std::array<int, step_phases.size()>> drag_;  // In percent.

  std::mutex mutex_;
  std::vector<protocol::StepTiming> laps_;
};

}  // namespace regroup
