#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "src/failpoint/fault_board.hpp"

/// Which faults a seed stands for. Nothing here depends on the job, a clock or the platform.
namespace regroup::tools::chaos {

using Kind = Injection::Kind;

/// A named point, or none for a signal from outside at a random instant.
using Moment = std::optional<Point>;

std::string_view name_of(Moment moment);

/// Whether a member comes there only while the job recovers or regroups.
bool is_in_recovery(Moment moment);

/// What may be drawn.
struct FaultMix {
  static constexpr int largest_burst = FaultBoard::slots;

  /// With their weights. Those that must be waited out are rarer.
  std::map<Kind, int> kinds{{Kind::kill, 10},   {Kind::crash, 2},   {Kind::freeze, 2},
                            {Kind::hang, 1},    {Kind::abort, 3},   {Kind::leave, 2},
                            {Kind::bitflip, 3}, {Kind::poison, 2},  {Kind::exception, 2},
                            {Kind::pause, 1},   {Kind::preempt, 1}, {Kind::orphan, 1}};
  std::set<Moment> moments;  ///< Empty for all.
  int every = 10;
  int burst = 3;

  bool allows(Moment moment) const { return moments.empty() || moments.contains(moment); }

  /// Throws UsageError if no burst could begin.
  void validate() const;
};

/// Reads "kill:3,freeze". Throws UsageError.
std::map<Kind, int> parse_kinds(std::string_view list);

/// Reads "random,vote,donate". Throws UsageError.
std::set<Moment> parse_moments(std::string_view list);

struct PlannedFault {
  Kind kind = Kind::kill;
  Moment moment;
  std::uint32_t victim = 0;  ///< Modulo the number of ranks, or of processes.
  /// From 0 to 1. Of a signal that begins a burst, how far into a step it comes. Of a later one,
  /// how long after the first.
  double delay_fraction = 0;

  bool operator==(const PlannedFault&) const = default;
};

/// As in "kill@vote".
std::string to_string(const PlannedFault& fault);

/// Faults that come together. The first begins a recovery, which the rest join or interrupt.
struct Burst {
  int quiet_steps = 0;  ///< Before it. With none, it comes while the job starts.
  std::vector<PlannedFault> faults;
  bool waits_for_end = false;  ///< It waits for the program's end, however far off that is.

  bool operator==(const Burst&) const = default;
};

/// The burst with that number, from 0, for a valid menu. A last fault may be
/// kept for the program's end.
Burst draw_burst(const FaultMix& mix, std::uint64_t seed, std::uint64_t number, bool is_last);

}  // namespace regroup::tools::chaos
