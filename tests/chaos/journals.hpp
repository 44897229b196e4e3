#pragma once

#include <filesystem>
#include <optional>
#include <ostream>
#include <set>
#include <string>
#include <vector>

#include "src/trace/format.hpp"

namespace regroup::chaos {

/// The strategies that tests look for, as the journal's stored format spells them.
namespace strategy {
inline const std::string repair = "repair";
inline const std::string replace = "replace";
inline const std::string shrink = "shrink";
inline const std::string roll_back = "roll back";
}  // namespace strategy

/// A fault that names a member or a rank. Initial members have the ids 1, 2, ... in rank order.
struct Culprit {
  Cause cause = Cause::died;
  Rank rank = -1;  ///< -1 for a spare.
  int member = 0;

  bool operator==(const Culprit&) const = default;
};

std::ostream& operator<<(std::ostream& out, const Culprit& culprit);

/// What has happened in a job, as data: a snapshot of the journals in its run folder, over all
/// launches. Events come in the order of time. While the job runs, the last moment may be missing.
///
/// Every query throws if no coordinator has a journal there. So a check that nothing has happened
/// cannot pass only because the job was given no run folder.
class Journals {
 public:
  explicit Journals(const std::filesystem::path& run_dir);

  /// Whether a coordinator has begun its journal, so that the queries work.
  bool exist() const;

  // What the coordinators have recorded.

  /// The ids of all members that have joined.
  std::set<int> members() const;

  std::vector<trace::Faulted> faults() const;
  std::vector<trace::Faulted> faults(Cause cause) const;

  /// Leaves out the faults that blame nobody, such as a timeout that has yet to be explained.
  std::vector<Culprit> culprits() const;

  /// The evidence of each fault of that cause which blames that rank.
  std::vector<std::string> evidence(Cause cause, Rank rank) const;

  /// The strategy of each decision.
  std::vector<std::string> strategies() const;
  std::vector<trace::Decided> decisions(const std::string& strategy) const;

  std::vector<trace::Stack> stacks() const;
  std::vector<trace::Straggled> stragglers() const;

  /// How often a member has taken over as coordinator.
  int failovers() const;

  /// The last ending of the job. Empty if no coordinator has seen the job end.
  std::optional<Terminated::Reason> ending() const;

  // What the members have recorded.

  /// For each recovery that a member has completed, the step after which the job went on.
  std::vector<std::int64_t> recoveries() const;

  /// How often a member has begun to stand by as a spare.
  int standbys() const;

  /// The names that the program has given to Job::log_scalar().
  std::set<std::string> scalars() const;

  /// The names of the long phases that have ended.
  std::set<std::string> long_phases() const;

 private:
  enum class Role : std::uint8_t { coordinator, member };

  struct File {
    Role role = Role::member;
    int pid = 0;
    std::vector<std::string> lines;  ///< Its events, which are parsed only when a query needs them.
  };

  template <class Event>
  struct Entry {
    Duration time{};
    int writer = 0;  ///< The id of the process that has recorded the event.
    Event event;
  };

  template <class Event>
  std::vector<Entry<Event>> entries(Role role) const;
  template <class Event>
  std::vector<Event> events(Role role = Role::coordinator) const;

  std::vector<File> files_;
};

}  // namespace regroup::chaos
