#pragma once

#include <optional>
#include <string>

#include "recovery/protocol/coordinator/effects.hpp"
#include "recovery/protocol/coordinator/membership.hpp"
#include "recovery/protocol/coordinator/phase.hpp"
#include "recovery/protocol/coordinator/stragglers.hpp"
#include "src/trace/status.hpp"

namespace regroup::protocol {

/// Whether the fault is a timeout that has not been traced to a member.
inline bool is_undiagnosed(const Fault& fault) {
  return fault.cause == Cause::timeout && fault.member == MemberId::none;
}

/// Describes the job to its operators: it writes faults, decisions and stragglers to the log and
/// the journal, and answers `regroup status`. Part of the Coordinator.
class StatusReporter {
 public:
  /// Lasts from the end of a generation until the job is training again, however many generations
  /// that takes.
  struct Incident {
    Time began;
    bool has_fault = false;    ///< If false, the job has only stopped at a step boundary.
    std::string summary = {};  ///< The decisions so far, for people to read.
  };

  StatusReporter(const Policy& policy, const Membership& members, Effects& out)
      : policy_(policy), members_(members), out_(out) {}

  const std::optional<Incident>& incident() const noexcept { return incident_; }
  /// Returns the incident that is under way, and begins one if there is none.
  Incident& open_incident(Time now) {
    return incident_ ? *incident_ : incident_.emplace(Incident{now});
  }

  /// Logs the fault, and counts it unless it has yet to be diagnosed.
  void record_fault(const Fault& fault);
  void count_fault(const Fault& fault);
  /// `culprit` may be null.
  void record_verdict(const Verdict& verdict, const Member* culprit);
  void log_stack(const std::string& member_name, std::string_view stack);
  /// Call it before the plan's view is installed.
  void record_decision(const Plan& plan);
  /// All ranks have reported for an operator's pause.
  void record_pause();
  /// A recovery is complete. That ends the incident, unless another fault has come first.
  void record_resumed(std::int64_t step, Phase phase, Time now);
  void record_timing(const Member& member, const StepTiming& timing);

  const Stragglers& stragglers() const noexcept { return stragglers_; }

  trace::Status status(Phase phase, const GenerationEnd& ending, Time now) const;

 private:
  const char* job_state(Phase phase, const GenerationEnd& ending) const;
  const char* member_state(const Member& member) const;

  const Policy& policy_;
  const Membership& members_;
  Effects& out_;

  std::optional<Incident> incident_;
  trace::Status counters_;  ///< Only the counts of faults and recoveries are kept up to date.
  Stragglers stragglers_;
};

}  // namespace regroup::protocol
