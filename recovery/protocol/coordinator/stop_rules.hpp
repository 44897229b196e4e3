#pragma once

#include <map>
#include <optional>
#include <string>

#include "recovery/protocol/coordinator/failure_detector.hpp"
#include "recovery/protocol/planner/planner.hpp"

namespace regroup::protocol {

/// Decides when the job saves and stops although it could form another view: on request, or because
/// a failure would only repeat itself. Part of the Coordinator.
class StopRules {
 public:
  StopRules(const Policy& policy, const CoordinatorState& state, Membership& members,
            const FailureDetector& failures)
      : policy_(policy), state_(state), members_(members), failures_(failures) {}

  /// The job stops at its next decision. Only the first request's reason is kept.
  void request_stop(std::string why) {
    if (stop_request_.empty()) stop_request_ = std::move(why);
  }

  /// A program that has thrown after its last call and one that has thrown between two calls look
  /// alike, until a peer either finishes or begins the next call. So the ranks that are still in
  /// the call's last vote, which the failed member has passed, are told to pass it too and report
  /// again.
  Invitations release_last_voters() const;

  /// Deals with the members whose programs have thrown, once all participants have reported.
  /// Returns a member that must be excluded before the next view is chosen, if there is one.
  ///
  /// A single failure costs only its member, which first hands its state over if it holds a last
  /// copy. A failure between calls, or two at the same position, would recur in every replacement,
  /// and so stop the job.
  std::optional<Exclusion> settle_program_failures(GenerationEnd& ending);

  /// If the ranks have outvoted a member's arithmetic, this keeps its device out. Returns the
  /// member to exclude, unless it must first hand a last copy over.
  std::optional<Exclusion> settle_bad_device(const GenerationEnd& ending);

  /// Unless a spare can take its place, no member stands aside for GenerationEnd::dispute.
  void settle_dispute(GenerationEnd& ending);

  /// Goes on counting where `last` has stopped, so that a failure cannot restart the workers for
  /// ever.
  void inherit_retries(const StopRules& last) { retries_ = last.retries_; }

  /// Counts a decision that makes the job attempt the same step again.
  void count_retry(const Decision& decision, const GenerationEnd& ending, Time now);

  /// Why the job must stop instead of going on from `position`. Empty if it may go on.
  std::string why_stop(Position position, const GenerationEnd& ending, Time now) const;

 private:
  bool undo_opening(Position position);

  const Policy& policy_;
  const CoordinatorState& state_;
  Membership& members_;
  const FailureDetector& failures_;

  std::string stop_request_;
  std::optional<Position> last_failure_;  ///< Where a member's program has last thrown.
  std::map<Position, int> retries_;
  Time link_retry_at_{};  ///< When a retry for a lost link was last counted.
};

}  // namespace regroup::protocol
