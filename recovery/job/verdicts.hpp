#pragma once

#include "recovery/job/session.hpp"
#include "recovery/job/trial.hpp"
#include "recovery/job/weight_watch.hpp"
#include "regroup/detail/step_checks.hpp"

namespace regroup {

/// Carries out what a Trial has found, and remembers it for later steps: whether the program
/// repeats its bits, and which steps no audit has covered. Part of the Auditor.
///
/// All ranks call each function together, with the same reports, so they remember the same.
class Verdicts {
 public:
  using Kind = protocol::Verdict::Kind;

  static constexpr const char* no_third = ", and no third can say which is right";

  Verdicts(MemberRuntime& runtime, MemberSession& session, StateTable& table, StepLedger& ledger,
           WeightWatch& weights, const detail::StepChecks::Framework& framework, Trial& trial,
           const RunNotes& own)
      : runtime_(runtime),
        session_(session),
        table_(table),
        ledger_(ledger),
        weights_(weights),
        framework_(framework),
        trial_(trial),
        own_(own) {}

  /// Once the Trial of a new attempt has begun. `is_first` in the generation's first.
  void begin_step(bool is_first);
  /// Part of the step's update.
  void commit_step();

  /// Exchanges the ranks' reports on a run. A newcomer learns from them what the others remember.
  RunReports gather(const Runs& runs, bool lacks_digests);
  void rule_out_damage();

  // The findings. Those that do not return end the run, or the generation.

  void note_clean(const RunReports& all);
  void note_unrepeatable(std::string_view why);
  void agree_to_skip(Kind kind, std::string evidence, bool is_programs_call);
  [[noreturn]] void skip_for_data(const Trial::Alarm& alarm, std::string_view evidence);
  void report_passing(int replica, std::string_view evidence);
  void report(Kind kind, std::string_view evidence, Rank culprit = -1);
  [[noreturn]] void blame(const RunReports& all, const Judgement& judgement);
  void blame_non_finite(const RunReports& all, const Trial::Alarm& alarm);
  void ask_spare(const RunReports& all, Rank aside, const std::string& why);
  void settle_dispute();
  [[noreturn]] void stop(const std::string& why);

  // What is remembered.

  /// The last audit that came to a result was clean, or blamed a device.
  bool is_proven() const noexcept { return is_proven_; }
  /// Audits would show nothing in this generation.
  bool has_given_up() const noexcept { return has_given_up_; }
  /// Whether a framework's replays have given the bits of its real passes.
  bool are_passes_like() const noexcept { return are_passes_like_; }
  void set_passes_like(bool are_like) noexcept { are_passes_like_ = are_like; }
  /// Allows the eviction of one newcomer, and the next only once a newcomer has passed an audit.
  bool may_evict_newcomer() noexcept { return !std::exchange(has_evicted_newcomer_, true); }
  /// The first step that this member has committed since its last clean audit, or 0.
  std::int64_t first_unaudited() const noexcept { return first_unaudited_; }
  const Dispute& dispute() const noexcept { return dispute_; }

  /// Microbatches that this rank's program has named as bad. They outlast a roll-back.
  void mark_bad(MicrobatchRange range) { own_bad_.push_back(range); }
  const std::vector<MicrobatchRange>& own_bad() const noexcept { return own_bad_; }
  /// One of those that the other ranks may not know of.
  std::optional<MicrobatchRange> unshared_bad() const;

 private:
  [[noreturn]] void evict(MemberId member, Rank rank, std::int64_t unaudited, std::string evidence,
                          const Dispute& next = {});
  [[noreturn]] void end_generation(MemberId culprit, Rank rank, std::string_view evidence);

  MemberRuntime& runtime_;
  MemberSession& session_;
  StateTable& table_;
  StepLedger& ledger_;
  WeightWatch& weights_;
  const detail::StepChecks::Framework& framework_;
  Trial& trial_;
  const RunNotes& own_;

  bool is_proven_ = false;
  bool has_given_up_ = false;
  bool are_passes_like_ = false;
  bool has_told_ = false;  ///< The job has said that the program does not repeat its bits.
  bool has_evicted_newcomer_ = false;
  bool is_newcomer_ = true;  ///< This member has had no clean audit.
  Dispute dispute_;
  std::int64_t first_unaudited_ = 0;
  std::vector<MicrobatchRange> own_bad_;
};

}  // namespace regroup
