#pragma once

#include <optional>
#include <string>

#include "recovery/protocol/commit_rule.hpp"
#include "recovery/state/compare.hpp"

namespace regroup {

/// Decides whether state that is not as it should be is the program's doing, or a fault.
///
/// A fault is repaired from a good copy. A program's mistake would only return after the repair, so
/// it is a UsageError, on every rank at once. The copies concerned are condemned first, so that no
/// checkpoint is written from them. Functions that check are collectives of the world.
class CopyChecker {
 public:
  CopyChecker(StateTable& table, const Options& options, Group world, GroupOf group_of);

  /// For the ballot: no comparison has followed a step of this member's yet, or the last one went
  /// against it. A newcomer that lacks some unprotected state shows that in its first update.
  bool wants_comparison() const noexcept { return is_unproven_; }

  /// After a step has committed. `compare_next` is what its vote has said of wants_comparison(),
  /// and false if a recovery has rolled it forward.
  void note_step(bool compare_next) noexcept;
  /// After a recovery, in which ranks may have missed the last vote's outcome.
  void note_recovery(bool has_new_state) noexcept;

  /// Compares the copies if that is due, and condemns those that a majority contradicts. Returns
  /// what is in dispute if there is no majority, and the program is not to blame. Else empty.
  std::string check_before_step(std::int64_t committed_steps);
  /// The same at the end of a run, with no dispute that could be a fault.
  void check_closing(std::int64_t committed_steps);
  /// Checks that all ranks have written alike since the last call.
  void check_opening();

  /// When some rank has found at a vote that state in the program's memory fails its checksums.
  /// `changed` names the first such state of this member, if it has any. Returns if that is damage.
  void check_early_write(const std::string& changed, protocol::Position target);

  /// Throws UsageError on every rank if `mistake` is not empty on any.
  void refuse_together(const std::string& mistake) const;

 private:
  std::string compare(std::int64_t committed_steps, bool may_be_fault);
  void refuse_copies(const std::string& mistake, const std::vector<Difference>& differences) const;

  StateTable& table_;
  const std::int64_t every_;
  const Group world_;
  const GroupOf group_of_;

  bool is_unproven_ = true;
  bool has_stepped_ = false;  ///< Since it last got its state from elsewhere.
  bool is_due_ = false;
  std::optional<std::int64_t> outvoted_after_;  ///< That step.

  // The same write in every attempt at one transaction is no chance.
  std::string last_changed_;
  protocol::Position last_target_;
  int repeats_ = 0;
};

}  // namespace regroup
