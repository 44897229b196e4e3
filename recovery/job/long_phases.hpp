#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>

#include "regroup/state.hpp"
#include "src/trace/journal.hpp"

namespace regroup {

/// The stretches that the application has marked as long. Any thread.
class LongPhases {
 public:
  using Clock = std::chrono::steady_clock;

  struct Extension {
    std::string name;  ///< Of the latest phase that is under way, if any.
    Clock::time_point until;
  };

  /// Once a phase has ended, those that wait get `aftermath`, as if they had only just begun to.
  LongPhases(trace::Journal& journal, Duration aftermath);
  LongPhases(const LongPhases&) = delete;
  LongPhases& operator=(const LongPhases&) = delete;
  ~LongPhases();

  /// The result may outlive this.
  Registration begin(std::string name, Duration limit);

  /// For any thread but the training thread. Its marks do not show that the program moves, so those
  /// that follow closely on each other, after one `step`, count their limits from the first.
  Registration begin_aside(std::string name, Duration limit, std::int64_t step);

  Extension excuse() const;

 private:
  struct State;
  class Mark;

  std::shared_ptr<State> state_;
};

}  // namespace regroup
