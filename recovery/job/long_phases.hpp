#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "regroup/state.hpp"
#include "src/trace/journal.hpp"

namespace regroup {

/// The phases that the program has marked with Job::long_phase(). Each extends the deadlines of the
/// job's operations, which the heartbeats pass on to the other members. Any thread.
class LongPhases {
 public:
  using Clock = std::chrono::steady_clock;

  struct Extension {
    std::string name;  ///< The name of the latest phase that is under way, or empty.
    Clock::time_point until;
  };

  /// When a phase ends, deadlines stay extended by `op_timeout`, so that the members who have
  /// waited for the phase get a full timeout from then on.
  LongPhases(trace::Journal& journal, Duration op_timeout);
  LongPhases(const LongPhases&) = delete;
  LongPhases& operator=(const LongPhases&) = delete;
  ~LongPhases();

  /// Begins a phase that lasts while the result lives. The result may outlive this object.
  ///
  /// Phases on other threads than the training thread do not show that training advances, and an
  /// endless series of them would hide a hang. So if they follow each other closely, at the same
  /// committed `step`, their limits all count from the start of the first.
  Registration begin(std::string name, Duration limit, bool is_training_thread, std::int64_t step);

  Extension extension() const;

 private:
  struct State;
  class OpenPhase;

  std::shared_ptr<State> state_;
};

}  // namespace regroup
