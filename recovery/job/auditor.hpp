#pragma once

#include "recovery/job/alarm_judge.hpp"
#include "recovery/job/audit_judge.hpp"

namespace regroup {

/// Decides what becomes of a step whose arithmetic is in doubt: it is committed, skipped, or run
/// again, or a device is evicted. docs/arithmetic.md has the rules.
///
/// Every decision follows from reports that all ranks have gathered, so all take it together. This
/// class takes in what the program reports, and leads a Trial from run to run. detail::StepChecks
/// says which threads may call.
class Auditor final : public detail::StepChecks {
 public:
  Auditor(MemberRuntime& runtime, MemberSession& session, StateTable& table, StepLedger& ledger,
          WeightWatch& weights)
      : runtime_(runtime),
        session_(session),
        ledger_(ledger),
        weights_(weights),
        verdicts_(runtime, session, table, ledger, weights, framework_, trial_, own_) {}

  // For the TransactionRunner, in this order.

  void begin_step(std::int64_t step, MicrobatchRange microbatches);
  void begin_run();
  /// The rank whose share this run computes.
  Rank owner_of_share() const {
    return shift() == 0 ? runtime_.rank.load() : trial_.ring().neighbour(shift());
  }
  /// Calls examine() if all ranks know that it is needed.
  void before_vote();
  /// Whether this rank has an alarm or a wish that the others must hear of before the step commits.
  bool objects() const;
  bool wants_another_run() const noexcept { return trial_.next_run.has_value(); }
  bool drops_updates() const noexcept { return trial_.skip && trial_.skip->drops_updates; }
  /// Part of the step's update.
  void commit_step();
  /// The latest step that a verdict could take the job back to, or -1 if none would.
  std::int64_t step_to_keep() const noexcept;

  // These implement functions of Step and Job.

  void skip(std::string_view reason);
  void own_alarm(std::string_view reason);
  void check(Buffer gradients);
  bool is_replaying() const noexcept { return trial_.is_replaying(); }
  void mark_bad(MicrobatchRange range) { verdicts_.mark_bad(range); }

  // detail::StepChecks.

  void set_framework(Framework framework) override { framework_ = std::move(framework); }
  Registration watch_weights(const std::vector<std::string>& states,
                             std::function<bool()> are_finite) override {
    return weights_.add(states, std::move(are_finite));
  }
  Registration watch_program(std::function<std::string()> describe) override {
    return audits_.watch_program(std::move(describe));
  }
  std::uint64_t run_count() const noexcept override { return run_count_; }
  int shift() const noexcept override;
  bool is_skipping() const noexcept override { return trial_.skip.has_value(); }
  bool wants_digests() const noexcept override { return trial_.run != Run::plain; }
  bool is_auditing() const noexcept override { return wants_digests() && !trial_.alarm; }
  bool scans_every_gradient() const noexcept override { return alarms_.has_unattributed_fault(); }
  bool miscomputes() const noexcept override { return runtime_.failpoints.miscomputes(); }
  void inspect(Buffer gradient) override;
  ConstBuffer inspected(ConstBuffer gradient) override;
  void note_own_non_finite() noexcept override { own_.is_non_finite = true; }
  void alarm(std::string_view reason) override;
  bool observe(double loss, double gradient_norm) override;
  void examine() override;
  bool is_audit_due() const noexcept override;
  void audit(std::optional<std::uint64_t> own, const Repeat& repeat) override {
    audits_.audit(own, repeat);
  }
  void check_reduction(std::uint64_t balance) override;
  std::string exchange(std::string_view bytes, int shift) override {
    return trial_.ring().exchange(bytes, shift);
  }
  std::uint64_t digest_of(ConstBuffer values) const override;
  std::uint64_t checksum_of(ConstBuffer sums, std::size_t offset) const override;
  bool are_finite(ConstBuffer values) const override;

 private:
  std::int64_t audit_interval() const noexcept;
  void scan(ConstBuffer gradient);
  void examine_candidate(const RunReports& all);
  void confirm(const std::vector<Runs>& replicas);

  MemberRuntime& runtime_;
  MemberSession& session_;
  StepLedger& ledger_;
  WeightWatch& weights_;
  Framework framework_;
  std::optional<Generation> generation_;
  std::optional<ReplicaRing> ring_;  ///< Of that generation.
  std::uint64_t run_count_ = 0;

  Trial trial_;
  RunNotes own_;
  Verdicts verdicts_;
  AlarmJudge alarms_{runtime_, framework_, trial_, verdicts_};
  AuditJudge audits_{runtime_, session_, trial_, verdicts_};

  std::optional<StepLedger::Sizes> sizes_;  ///< What observe() was given in this run.
  device::Allocation spoiled_;
};

}  // namespace regroup
