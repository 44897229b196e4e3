#pragma once

#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "recovery/protocol/messages.hpp"

namespace regroup::protocol {

/// Finds the ranks that are steadily late. Part of the Coordinator.
///
/// In each timed step, a rank's own time is compared with the median of the ranks that do the same
/// work. A late step adds one point to the rank's score, and any other step takes three off. So a
/// rank is named as a straggler only if it is late in more than three steps out of four, which
/// noise that hits all ranks alike cannot cause.
class Stragglers {
 public:
  /// The score at which a rank is named as a straggler. It stays named until its score is 0 again.
  static constexpr int naming_score = 32;

  /// Medians over a straggler's latest timed steps.
  struct Lateness {
    Duration time{};   ///< How much longer than its peers it takes for a step.
    double ratio = 0;  ///< The ratio of `time` to its peers' own time.
    std::string_view phase;
  };

  struct Change {
    MemberId member = MemberId::none;
    std::optional<Lateness> lateness;  ///< Empty if the member has caught up.
  };

  /// Judges the step once every rank's timing is in, and returns the members that are newly named
  /// or have caught up. All timings must be of one generation.
  std::vector<Change> add(MemberId member, Rank rank, const StepTiming& timing, int world,
                          const MeshShape& shape);

  /// Starts a generation. Members that still have a rank keep their scores.
  void adopt(const View& view);

  const std::map<MemberId, Lateness>& named() const noexcept { return named_; }

 private:
  struct Sample {
    MemberId member = MemberId::none;
    StepTiming timing;
  };

  /// How much longer one step took a member than its peers.
  struct Excess {
    StepTiming::Times times{};
    double ratio = 0;
  };

  struct Record {
    int score = 0;
    std::deque<Excess> recent;
  };

  void compare(std::span<const Sample* const> cohort, std::vector<Change>& changes);
  void judge(const Sample& sample, const StepTiming::Times& usual, std::vector<Change>& changes);
  static Lateness summarise(const std::deque<Excess>& recent);

  std::map<std::int64_t, std::map<Rank, Sample>> open_;  ///< The steps that lack timings.
  std::map<MemberId, Record> records_;  ///< For the members whose score is above 0.
  std::map<MemberId, Lateness> named_;
};

}  // namespace regroup::protocol
