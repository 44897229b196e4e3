#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <variant>

#include "regroup/errors.hpp"

/// The events that a journal holds. They are plain data, so that the protocol can create them
/// without I/O or a clock. Their fields are a stored format: see format.cpp.
namespace regroup::trace {

// From a member and from the coordinator.

struct Joined {
  /// Distinguishes the launches that have used one run folder. A later launch has a higher number.
  std::int64_t launch = 0;
  MemberId member = MemberId::none;
  std::string host;
  std::string device;
  int pid = 0;
};

/// The fault that ended a generation. A fault with several culprits is one event for each.
struct Faulted {
  std::string cause;
  Generation generation = 0;
  MemberId member = MemberId::none;
  Rank rank = -1;
  std::string evidence;
  std::string group = {};
  std::string operation = {};

  static Faulted of(const Fault& fault) {
    return {std::string(to_string(fault.cause)),
            fault.generation,
            fault.member,
            fault.rank,
            fault.evidence,
            fault.group,
            fault.operation};
  }
};

/// Where a member's training thread was stuck.
struct Stack {
  MemberId member = MemberId::none;
  Generation generation = 0;
  std::string text;
};

/// The end of the job, in the coordinator's journal, or of the member, in that member's journal.
struct Ended {
  std::string reason;
  std::string message;

  static Ended of(Terminated::Reason reason, std::string message);
};

// From the coordinator.

struct Decided {
  Generation generation = 0;  ///< The generation that the decision begins.
  std::int64_t step = 0;      ///< The last committed step, before any roll-back.
  int world = 0;
  /// "repair", "replace", "shrink", "grow", "roll back", "last gasp", "close" or "regroup".
  std::string strategy;
  std::string summary;  ///< The decision's line in the log.
};

struct Straggled {
  MemberId member = MemberId::none;
  Rank rank = -1;
  Generation generation = 0;
  std::int64_t step = 0;
  std::string phase;
  Duration late{};   ///< How late the member is in each step.
  double ratio = 0;  ///< 0.3 if the member is 30% slower than its peers.
};

/// A verdict on a step that ends no generation. A bad device is a Faulted.
struct Judged {
  std::string verdict;  ///< "passing fault", "bad data", "skipped" or "not repeatable".
  Generation generation = 0;
  std::int64_t step = 0;
  MemberId member = MemberId::none;  ///< Whose device a passing fault is counted against.
  Rank rank = -1;
  std::string evidence;
};

// From a member.

struct RankAssigned {
  Generation generation = 0;
  Rank rank = -1;  ///< -1 for a donor or a spare.
  int world = 0;
};

/// The stages of a recovery, and the other phases in which a member takes no steps.
enum class Phase : std::uint8_t { stop, agree, rebuild, repair, resume, save, standby };

std::string_view to_string(Phase phase) noexcept;

/// A phase lasts until the next Entered, Recovered or Ended.
struct Entered {
  Phase phase = Phase::stop;
};

struct Recovered {
  Generation generation = 0;
  std::int64_t step = 0;  ///< The last committed step, after any roll-back.
  std::uint64_t bytes_received = 0;
};

/// A period that the application or the library has named, such as "evaluation". It is recorded
/// when it ends.
struct Marked {
  std::string name;
  Duration duration{};
};

/// Statistics of the values that a trainer has logged under one name.
struct Summary {
  /// The number of finite values. `mean`, `min` and `max` describe only those.
  std::int64_t count = 0;
  double mean = 0;
  double min = 0;
  double max = 0;
  std::int64_t non_finite = 0;

  void add(double value) noexcept;
  void add(const Summary& other) noexcept;
};

/// Consecutive committed steps, stamped with the time of the last commit. Only the Journal creates
/// this event.
struct Steps {
  Generation generation = 0;
  std::int64_t last = 0;
  std::int64_t count = 0;  ///< 0 if the event only carries scalars.
  Duration duration{};     ///< From the start of the first step to the last commit.
  std::map<std::string, Summary, std::less<>> scalars = {};
};

/// An attempt at a step that was discarded. Only the Journal creates this event.
struct Discarded {
  Generation generation = 0;
  std::int64_t step = 0;
  Duration duration{};
};

using Event = std::variant<Joined, Faulted, Stack, Ended, Decided, Straggled, RankAssigned, Entered,
                           Recovered, Marked, Steps, Discarded, Judged>;

}  // namespace regroup::trace
