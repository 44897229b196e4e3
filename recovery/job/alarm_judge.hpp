#pragma once

#include "recovery/job/verdicts.hpp"

namespace regroup {

/// Follows an alarm up with more runs, until they show a passing fault, a bad device or bad data.
/// Part of the Auditor, which calls one function after each run. They throw to have another run.
class AlarmJudge {
 public:
  AlarmJudge(MemberRuntime& runtime, const detail::StepChecks::Framework& framework, Trial& trial,
             Verdicts& verdicts)
      : runtime_(runtime), framework_(framework), trial_(trial), verdicts_(verdicts) {}

  /// After a run that has raised an alarm. It returns only if the step is skipped at once.
  void open(const RunReports& all, const std::string& own_reason);
  /// After the ranks have repeated their own shares.
  [[noreturn]] void examine_repeat(const RunReports& all, Trial::Alarm& alarm);
  /// After the alarm has come twice, and other replicas have computed each share.
  [[noreturn]] void judge_replays(const RunReports& all, Trial::Alarm& alarm);

  /// See detail::StepChecks::scans_every_gradient().
  bool has_unattributed_fault() const noexcept { return has_unattributed_fault_; }

 private:
  void judge_without_bits(const RunReports& all, const Trial::Alarm& alarm);
  void judge_disputed_alarm(const RunReports& all, const Trial::Alarm& alarm);

  MemberRuntime& runtime_;
  const detail::StepChecks::Framework& framework_;
  Trial& trial_;
  Verdicts& verdicts_;
  bool has_unattributed_fault_ = false;
  /// The step and the replica of the last alarm that stayed with its replica, whatever the share.
  std::pair<std::int64_t, int> last_staying_alarm_{0, -1};
};

}  // namespace regroup
