#pragma once

#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "recovery/protocol/messages.hpp"

namespace regroup::protocol {

/// Finds the ranks that are steadily late.
///
/// In each timed step, a rank's own time is compared with the median of the ranks that do the same
/// work. A late step adds a point to its score, and any other takes three off. So it is named only
/// if it is late in more than three steps of four, which no noise that hits all ranks alike can do.
class Stragglers {
 public:
  /// The score at which a rank is named. It is cleared again at 0.
  static constexpr int naming_score = 32;

  /// Medians over its latest timed steps.
  struct Lateness {
    Duration time{};   ///< In each step.
    double ratio = 0;  ///< Of that to its peers' own time.
    std::string_view phase;
  };

  struct News {
    MemberId member = MemberId::none;
    std::optional<Lateness> lateness;  ///< None if it has caught up.
  };

  /// A step is judged once every rank's lap is in. All must be of one generation.
  std::vector<News> hear(MemberId member, Rank rank, const StepTiming& lap, int world,
                         const MeshShape& shape);

  /// Starts a generation. Members that still have a rank keep their scores.
  void adopt(const View& view);

  const std::map<MemberId, Lateness>& named() const noexcept { return named_; }

 private:
  struct Sample {
    MemberId member = MemberId::none;
    StepTiming lap;
  };

  /// What one step took a member beyond its peers.
  struct Excess {
    StepTiming::Times times{};
    double ratio = 0;
  };

  struct Record {
    int score = 0;
    std::deque<Excess> recent;
  };

  void compare(std::span<const Sample* const> cohort, std::vector<News>& news);
  void judge(const Sample& sample, const StepTiming::Times& usual, std::vector<News>& news);
  static Lateness summarise(const std::deque<Excess>& recent);

  std::map<std::int64_t, std::map<Rank, Sample>> open_;  ///< By step.
  std::map<MemberId, Record> records_;                   ///< Of those with a score.
  std::map<MemberId, Lateness> named_;
};

}  // namespace regroup::protocol
