#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <variant>

#include "regroup/errors.hpp"

/// What a journal holds. Plain data, so that the protocol can make it without I/O or a clock.
namespace regroup::trace {

// From a member and from the coordinator.

struct Joined {
  std::int64_t launch = 0;  ///< Tells the jobs that have used one folder apart, and orders them.
  MemberId member = MemberId::none;
  std::string host;
  std::string device;
  int pid = 0;
};

/// One culprit of the end of a generation. A fault with several is one event for each.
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

/// Of the job in the coordinator's journal, and of the member in its own.
struct Ended {
  std::string reason;
  std::string message;

  static Ended of(Terminated::Reason reason, std::string message);
};

// From the coordinator.

struct Decided {
  Generation generation = 0;  ///< The new one.
  std::int64_t step = 0;      ///< The last that is committed, before any roll-back.
  int world = 0;
  /// "repair", "replace", "shrink", "grow", "roll back", "last gasp", "close" or "regroup".
  std::string strategy;
  std::string summary;  ///< As it is logged.
};

struct Straggled {
  MemberId member = MemberId::none;
  Rank rank = -1;
  Generation generation = 0;
  std::int64_t step = 0;
  std::string phase;
  Duration late{};   ///< In each step.
  double ratio = 0;  ///< 0.3 if it is 30% slower than its peers.
};

// From a member.

struct RankAssigned {
  Generation generation = 0;
  Rank rank = -1;  ///< -1 for a donor or a spare.
  int world = 0;
};

/// The stages of a recovery, and what else keeps a member from its steps.
enum class Phase : std::uint8_t { stop, agree, rebuild, repair, resume, save, standby };

std::string_view to_string(Phase phase) noexcept;

/// A phase lasts until the next, a Recovered or an Ended.
struct Entered {
  Phase phase = Phase::stop;
};

struct Recovered {
  Generation generation = 0;
  std::int64_t step = 0;  ///< The last that is committed, after any roll-back.
  std::uint64_t bytes_received = 0;
};

/// A stretch that the application or the library has named, such as "evaluation", at its end.
struct Marked {
  std::string name;
  Duration duration{};
};

/// The values that a trainer has logged under one name.
struct Summary {
  std::int64_t count = 0;  ///< Of the finite ones, which the next three describe.
  double mean = 0;
  double min = 0;
  double max = 0;
  std::int64_t non_finite = 0;

  void add(double value) noexcept;
  void add(const Summary& other) noexcept;
};

/// Consecutive committed steps, at the last one's commit. The Journal makes these.
struct Steps {
  Generation generation = 0;
  std::int64_t last = 0;
  std::int64_t count = 0;  ///< 0 if it only carries scalars.
  Duration duration{};     ///< From the first one's start.
  std::map<std::string, Summary, std::less<>> scalars = {};
};

/// An attempt at a step that was thrown away. The Journal makes these.
struct Discarded {
  Generation generation = 0;
  std::int64_t step = 0;
  Duration duration{};
};

using Event = std::variant<Joined, Faulted, Stack, Ended, Decided, Straggled, RankAssigned, Entered,
                           Recovered, Marked, Steps, Discarded>;

}  // namespace regroup::trace
