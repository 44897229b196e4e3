#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "regroup/types.hpp"

namespace regroup::trace {

/// A live job, as its coordinator sees it. `regroup status` and the metrics show it.
struct Status {
  struct Member {
    MemberId member = MemberId::none;
    Rank rank = -1;  ///< -1 for a member with no rank.
    /// "training", "recovering", "spare", "joining", "leaving" or "finished".
    std::string state;
    std::string host;
    std::string device;
    int pid = 0;
    std::int64_t step = 0;   ///< The last step that the member has committed.
    Duration silence{};      ///< The time since the member's last message.
    std::string phase = {};  ///< The long phase that the application has marked, if any.
    Duration late{};  ///< How late the member is in each step, while it counts as a straggler.
    std::string late_in = {};
  };

  /// "gathering", "training", "recovering", "waiting", "paused", "saving" or "ended".
  std::string state;
  Generation generation = 0;
  std::int64_t step = 0;
  int world = 0;
  int wanted_world = 0;             ///< The size that was asked for.
  std::map<std::string, int> mesh;  ///< tp, cp, ep, dp and pp. Empty until the job has formed.
  int spares = 0;
  /// How many members, or hosts, can be lost at once in the worst case while a copy of all state
  /// survives. -1 while no state is declared.
  int member_losses = -1;
  int host_losses = -1;
  /// The step that the job would go back to if it lost the last copy of some state, or -1 if it has
  /// no checkpoint.
  std::int64_t checkpoint_step = -1;
  std::vector<Member> members;

  // Counted since this coordinator became the leader.
  std::map<std::string, std::int64_t> faults;  ///< By cause.
  std::int64_t recoveries = 0;
  Duration recovery_time{};
  std::string last_fault;
  std::map<std::string, std::int64_t> verdicts = {};  ///< By Judged::verdict.
};

/// One line of JSON, with times in seconds. It is what `regroup status --json` prints.
std::string to_json(const Status& status);

/// Throws std::runtime_error unless `json` is a status of this version.
Status parse_status(std::string_view json);

}  // namespace regroup::trace
