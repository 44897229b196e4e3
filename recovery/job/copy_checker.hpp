#pragma once

#include <optional>
#include <string>

#include "recovery/protocol/commit_rule.hpp"
#include "recovery/state/compare.hpp"

namespace regroup {

/// Finds protected state that has changed wrongly, and decides whether a hardware fault or a
/// mistake of the program's is the cause. For the training thread.
///
/// A fault is repaired from a good copy. A mistake would only recur after the repair, so it becomes
/// a UsageError on every rank at once. The copies concerned are first marked as bad, so that no
/// checkpoint is written from them. The functions named check_* are collectives of the world.
class CopyChecker {
 public:
  CopyChecker(StateTable& table, const Options& options, Group world, GroupOf group_of);

  /// Whether this member asks, in the vote, for the copies to be compared before the next step. It
  /// asks until a comparison has followed one of its own updates, and again after it was outvoted.
  /// If a newcomer lacks some unprotected state, its first update is what shows that.
  bool wants_comparison() const noexcept { return is_unproven_; }

  /// Call it after a step has committed. `compare_next` says whether any rank asked for a
  /// comparison in the step's vote. It is false if a recovery has rolled the step forward.
  void note_step(bool compare_next) noexcept;
  /// Call it in a recovery. Some ranks may have missed the last vote's result, so this cancels the
  /// comparison that the vote asked for. With `has_new_state`, the member's state is replaced.
  void note_recovery(bool has_new_state) noexcept;

  /// Compares the copies if that is due, and marks those that a majority contradicts as corrupt. If
  /// copies differ with no majority and a fault may be the cause, it returns a description of the
  /// disputed range. Otherwise the result is empty.
  std::string check_before_step(std::int64_t committed_steps);
  /// Compares the copies at the end of a run. A difference with no majority counts as a mistake.
  void check_closing(std::int64_t committed_steps);
  /// Checks that all ranks have written alike since the last call.
  void check_opening();

  /// Call it when some rank has found, at a vote, that state in the program's memory fails its
  /// checksums. `change` is this member's, if any. Throws UsageError if the program has written the
  /// state. If the change counts as damage, the result tells whether it has hit every copy.
  bool check_early_write(const StateTable::Change& change, protocol::Position target);

  /// Throws UsageError on every rank if `mistake` is not empty on some rank. It is a collective.
  void refuse_together(const std::string& mistake) const;

 private:
  /// What has last given this member its state.
  enum class Source : std::uint8_t { program, recovery, update };

  std::string compare(std::int64_t committed_steps, bool may_be_fault);
  void refuse_copies(const std::string& mistake, const std::vector<Difference>& differences) const;

  StateTable& table_;
  const std::int64_t every_;
  const Group world_;
  const GroupOf group_of_;

  Source source_ = Source::program;
  bool is_unproven_ = true;                     ///< See wants_comparison().
  bool is_due_ = false;                         ///< The last vote has asked for a comparison.
  std::optional<std::int64_t> outvoted_after_;  ///< The step after which this member was outvoted.

  // If the same state changes in every attempt at one transaction, the program is the cause.
  std::string last_changed_;
  protocol::Position last_target_;
  int repeats_ = 0;
};

}  // namespace regroup
