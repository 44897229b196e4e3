#pragma once

#include "recovery/job/hook_list.hpp"
#include "recovery/job/replica_ring.hpp"
#include "recovery/job/session.hpp"
#include "recovery/job/step_ledger.hpp"
#include "recovery/job/weight_watch.hpp"
#include "regroup/detail/step_checks.hpp"

namespace regroup {

/// Decides what becomes of a step whose arithmetic is in doubt: it is committed, skipped, or run
/// again, or a device is evicted. docs/arithmetic.md has the rules.
///
/// Every decision follows from testimony that all ranks have gathered, so all take it together. To
/// have the body called again, it throws a StepAborted that trips no latch. A real fault ends the
/// attempt, and with it the trial. detail::StepChecks says which threads may call.
class Auditor final : public detail::StepChecks {
 public:
  Auditor(MemberRuntime& runtime, MemberSession& session, StateTable& table, StepLedger& ledger,
          WeightWatch& weights)
      : runtime_(runtime), session_(session), table_(table), ledger_(ledger), weights_(weights) {}

  // For the TransactionRunner, in this order.

  void begin_step(std::int64_t step, MicrobatchRange microbatches);
  void begin_run();
  /// The rank whose share this run computes.
  Rank owner_of_share() const {
    return shift() == 0 ? runtime_.rank.load() : ring().neighbour(shift());
  }
  /// Calls examine() if all ranks know that it is needed.
  void before_vote();
  /// Whether this rank has an alarm or a wish that the others must hear of before the step commits.
  bool objects() const;
  bool wants_another_run() const noexcept { return next_run_.has_value(); }
  bool drops_updates() const noexcept { return trial_.skip && trial_.skip->drops_updates; }
  /// Part of the step's update.
  void commit_step();
  /// The latest step that a verdict could take the job back to, or -1 if none would.
  std::int64_t step_to_keep() const noexcept;

  // These implement functions of Step and Job.

  void skip(std::string_view reason);
  void own_alarm(std::string_view reason);
  void check(Buffer gradients);
  bool is_replaying() const noexcept;
  void mark_bad(MicrobatchRange range) { own_bad_.push_back(range); }

  // detail::StepChecks.

  void set_framework(Framework framework) override { framework_ = std::move(framework); }
  Registration watch_weights(const std::vector<std::string>& states,
                             std::function<bool()> are_finite) override {
    return weights_.add(states, std::move(are_finite));
  }
  Registration watch_program(std::function<std::string()> describe) override;
  std::uint64_t run_count() const noexcept override { return run_count_; }
  int shift() const noexcept override;
  bool is_skipping() const noexcept override { return trial_.skip.has_value(); }
  bool wants_digests() const noexcept override { return run_ != Run::plain; }
  bool is_auditing() const noexcept override { return wants_digests() && !trial_.alarm; }
  bool is_wary() const noexcept override { return is_wary_; }
  bool miscomputes() const noexcept override { return runtime_.failpoints.miscomputes(); }
  void inspect(Buffer gradient) override;
  ConstBuffer inspected(ConstBuffer gradient) override;
  void note_own_non_finite() noexcept override { is_non_finite_ = true; }
  void alarm(std::string_view reason) override;
  bool observe(double loss, double gradient_norm) override;
  void examine() override;
  bool is_audit_due() const noexcept override;
  void audit(std::optional<std::uint64_t> own, const Repeat& repeat) override;
  void check_reduction(std::uint64_t balance) override;
  std::string exchange(std::string_view bytes, int shift) override {
    return ring().exchange(bytes, shift);
  }
  std::uint64_t digest_of(ConstBuffer values) const override;
  std::uint64_t checksum_of(ConstBuffer sums, std::size_t offset) const override;
  bool are_finite(ConstBuffer values) const override;

 private:
  using Kind = protocol::Verdict::Kind;
  using Finding = Judgement::Finding;
  using Testimonies = std::vector<Testimony>;

  /// How often a trial may begin anew in one attempt, because a run that should have been good is
  /// not.
  static constexpr int most_restarts = 2;
  static constexpr const char* no_third = ", and no third can say which is right";

  /// What a call of the body is for. Only `plain`, `audited` and `last` can commit.
  enum class Run : std::uint8_t {
    plain,
    ahead,      ///< An audit computes the neighbour's share first, so that the real run is last.
    audited,    ///< The real run of that audit.
    again,      ///< The rank's own share, once more.
    neighbour,  ///< After an alarm that has come twice.
    third,
    last,  ///< After a verdict.
  };

  struct Alarm {
    std::string reason;
    bool is_programs_call = false;
    Rank suspect = -1;  ///< The only rank whose own values were not finite, if there is one.
    int replica = -1;   ///< Likewise the only replica, once the alarm has come twice.
  };

  struct Skip {
    Kind kind;
    std::string evidence;
    bool drops_updates = false;
  };

  /// What the runs of one attempt at a step have shown. From `alarm` on, it is the same on all
  /// ranks.
  struct Trial {
    Runs runs;
    Exchanges again;  ///< What this rank has exchanged within its replica in these two runs.
    Exchanges third;
    std::optional<Alarm> alarm;
    std::optional<Skip> skip;
    std::vector<std::uint64_t> expected;  ///< Each replica's digest in Run::last, if known.
    /// A replica whose real pass differed from the replays of it, and the digest of that pass.
    std::optional<std::pair<int, std::uint64_t>> odd_pass;
    std::vector<MicrobatchRange> bad;  ///< For the ledger.
    int restarts = 0;
    bool is_clean = false;
    bool had_wrong_sums = false;
  };

  const ReplicaRing& ring() const noexcept { return *ring_; }  // NOLINT(*-optional-access)
  std::int64_t audit_interval() const noexcept;
  std::optional<MicrobatchRange> unshared_bad() const;
  bool is_among(const std::vector<MicrobatchRange>& ranges) const;
  void scan(ConstBuffer gradient);

  // In auditor_alarms.cpp.
  Testimonies gather(const Runs& runs, bool lacks_digests);
  void rule_out_damage();
  void examine_candidate(const Testimonies& all);
  void open_trial(const Testimonies& all);
  void confirm(const std::vector<Runs>& replicas);
  void examine_repeat(const Testimonies& all);
  void judge_alarm(const Testimonies& all, const Alarm& alarm);
  void judge_disputed_alarm(const Testimonies& all, const Alarm& alarm);
  [[noreturn]] void run_again(Run run);

  // In auditor_audits.cpp.
  Judgement judge_audit(const Testimonies& all);
  bool lacks_state(int replica);

  // In auditor_verdicts.cpp.
  void note_clean(const Testimonies& all);
  void agree_to_skip(Kind kind, std::string evidence, bool is_programs_call);
  [[noreturn]] void skip_for_data(const Alarm& alarm, std::string_view evidence);
  void note_unrepeatable(std::string_view why);
  void report_passing(int replica, std::string_view evidence);
  void report(Kind kind, std::string_view evidence, Rank culprit = -1);
  [[noreturn]] void condemn(const Testimonies& all, const Judgement& judgement);
  void ask_spare(const Testimonies& all, Rank aside, const std::string& why);
  void settle_dispute();
  [[noreturn]] void evict(MemberId member, Rank rank, std::int64_t unaudited, std::string evidence);
  [[noreturn]] void stop(const std::string& why);
  [[noreturn]] void end_generation(MemberId culprit, Rank rank, std::string_view evidence);

  MemberRuntime& runtime_;
  MemberSession& session_;
  StateTable& table_;
  StepLedger& ledger_;
  WeightWatch& weights_;
  Framework framework_;
  HookList<std::string&> descriptions_;  ///< See watch_program(). Each appends its lines.

  // For the member's life.
  bool is_proven_ = false;        ///< The last audit that came to a result was clean, or blamed.
  bool are_passes_like_ = false;  ///< A framework's replays have given the bits of its real passes.
  bool has_told_ = false;         ///< The job has said that the program does not repeat its bits.
  bool has_evicted_newcomer_ = false;  ///< And no newcomer has passed an audit since.
  bool is_newcomer_ = true;            ///< This member has had no clean audit.
  bool is_wary_ = false;
  Dispute dispute_;
  std::pair<std::int64_t, int> last_staying_alarm_{0, -1};  ///< Its step, and its replica.
  std::int64_t first_unaudited_ = 0;
  std::vector<MicrobatchRange> own_bad_;  ///< From mark_bad(). They outlast a roll-back.
  std::uint64_t run_count_ = 0;

  // For one generation.
  std::optional<Generation> generation_;
  std::optional<ReplicaRing> ring_;
  bool has_given_up_ = false;  ///< Audits would show nothing.

  // For one attempt at a step.
  std::int64_t step_ = 0;
  MicrobatchRange microbatches_;
  bool is_audit_due_ = false;
  Trial trial_;
  std::optional<Run> next_run_;

  // For one run.
  Run run_ = Run::plain;
  std::optional<std::string> alarm_;
  std::optional<std::string> skip_;
  bool is_programs_call_ = false;
  std::optional<StepLedger::Sizes> sizes_;
  std::atomic<std::uint64_t> digest_ = 0;
  std::atomic<bool> is_non_finite_ = false;
  device::Allocation spoiled_;
};

}  // namespace regroup
