#pragma once

#include <optional>
#include <string>

#include "recovery/protocol/coordinator/failure_detector.hpp"
#include "recovery/protocol/coordinator/full_restarts.hpp"
#include "recovery/protocol/coordinator/status_reporter.hpp"

namespace regroup::protocol {

/// Whether the cause means that a member is gone.
inline bool is_loss(Cause cause) {
  return cause == Cause::died || cause == Cause::frozen || cause == Cause::hung;
}

/// Keeps the job's Phase. It ends a generation or the whole job, records why, and tells the
/// members. Part of the Coordinator.
class PhaseTracker {
 public:
  PhaseTracker(const CoordinatorState& state, Membership& members, StatusReporter& status,
               const FailureDetector& failures, const FullRestarts& restarts, Effects& out)
      : state_(state),
        members_(members),
        status_(status),
        failures_(failures),
        restarts_(restarts),
        out_(out) {}

  Phase phase() const noexcept { return phase_; }
  /// When the present phase began.
  Time began() const noexcept { return began_; }
  GenerationEnd& ending() noexcept { return ending_; }
  /// Set once the job has ended.
  const std::optional<End>& outcome() const noexcept { return outcome_; }

  void enter(Phase phase, Time now);
  /// Moves the deadlines of the phase and of every member `gap` into the future.
  void postpone(Duration gap, Time now);

  /// Ends the generation. The loss of a member replaces an earlier fault as the cause, because that
  /// fault was probably what a survivor noticed of the loss.
  void interrupt(Fault fault, Time now);

  /// Ends the job, unless it has ended already.
  void finish(End end);
  /// Ends the job with no decision. Each member saves its last commit by itself, on another thread
  /// if its training thread is busy.
  void save_and_stop(std::string why);

  /// These count the parts of an emergency checkpoint, so that the End can say whether all are
  /// written.
  void expect_parts(int count) noexcept { unwritten_parts_ = count; }
  void note_written_part() noexcept { --unwritten_parts_; }

 private:
  const CoordinatorState& state_;
  Membership& members_;
  StatusReporter& status_;
  const FailureDetector& failures_;
  const FullRestarts& restarts_;
  Effects& out_;

  Phase phase_ = Phase::gathering;
  Time began_{};
  GenerationEnd ending_;
  std::optional<End> outcome_;
  int unwritten_parts_ = -1;  ///< A successor does not know the number.
};

}  // namespace regroup::protocol
