#include "recovery/job/auditor.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <set>
#include <utility>

#include "recovery/job/digests.hpp"
#include "src/base/checksum.hpp"

namespace regroup {
namespace {

using Finding = Judgement::Finding;

constexpr std::int64_t default_audit_interval = 1000;
/// How often a trial may begin anew in one attempt, because a run that should have been good is
/// not.
constexpr int most_restarts = 2;

/// Math libraries choose their code by the processor, so two models need not give the same bits.
const std::string& processor_model() {
  static const std::string model = [] {
    std::ifstream info("/proc/cpuinfo");
    for (std::string line; std::getline(info, line);) {
      if (line.starts_with("model name") || line.starts_with("CPU part")) return line;
    }
    return std::string();
  }();
  return model;
}

/// The lowest rank that has `flag` set, or -1.
Rank first_with(const std::vector<Testimony>& all, bool Testimony::*flag) {
  const auto found = std::ranges::find(all, true, flag);
  return found == all.end() ? -1 : static_cast<Rank>(found - all.begin());
}

bool any_has(const std::vector<Testimony>& all, bool Testimony::*flag) {
  return first_with(all, flag) >= 0;
}

Rank sole_suspect(const std::vector<Testimony>& all) {
  const bool is_one = std::ranges::count(all, true, &Testimony::is_non_finite) == 1;
  return is_one ? first_with(all, &Testimony::is_non_finite) : -1;
}

bool have_one_platform(const std::vector<Testimony>& all) {
  return std::ranges::count(all, all.front().platform, &Testimony::platform) == std::ssize(all);
}

bool overlaps(const std::vector<MicrobatchRange>& ranges, MicrobatchRange other) {
  return std::ranges::any_of(ranges, [&](MicrobatchRange each) {
    return each.begin < other.end && other.begin < each.end;
  });
}

}  // namespace

// A step's course.

void Auditor::begin_step(std::int64_t step, MicrobatchRange microbatches) {
  // A new generation may have a newcomer. Its first step is audited before it can commit anything.
  const Generation generation = runtime_.generation;
  const bool is_first = std::exchange(generation_, generation) != generation;
  if (is_first) {
    ring_.emplace(session_.mesh(), runtime_.state_group);
    has_given_up_ = false;
    had_finite_weights_ = had_finite_weights_ || are_weights_finite();
  }
  if (first_unaudited_ >= step) first_unaudited_ = 0;  // The job has rolled back.
  step_ = step;
  microbatches_ = microbatches;
  trial_ = {};
  const std::int64_t every = audit_interval();
  is_audit_due_ = every > 0 && (is_first || step % every == 0);
  next_run_ = is_audit_due_ && !framework_.audits_passes ? Run::ahead : Run::plain;
  runtime_.failpoints.set_audited(every == 1 && is_proven_ && ring().size() >= 3 &&
                                  ring().size() == session_.mesh().world());
}

std::int64_t Auditor::audit_interval() const noexcept {
  const Options& options = runtime_.options;
  const bool is_usual = framework_.audits_passes && options.strategies.retry && ring().size() > 1;
  return has_given_up_ ? 0 : options.audit_every.value_or(is_usual ? default_audit_interval : 0);
}

void Auditor::begin_run() {
  ++run_count_;
  run_ = std::exchange(next_run_, std::nullopt).value_or(Run::plain);
  alarm_ = skip_ = std::nullopt;
  sizes_.reset();
  is_programs_call_ = false;
  digest_ = 0;
  is_non_finite_ = false;
  for (const std::vector<MicrobatchRange>& ranges : {ledger_.bad(), own_bad_}) {
    if (overlaps(ranges, microbatches_)) skip("a roll-back has named its microbatches as bad");
  }
}

bool Auditor::is_replaying() const noexcept {
  return run_ != Run::plain && run_ != Run::audited && run_ != Run::last;
}

int Auditor::shift() const noexcept {
  if (run_ == Run::third) return third_shift(ring().size());
  return run_ == Run::ahead || run_ == Run::neighbour ? 1 % ring().size() : 0;
}

void Auditor::before_vote() {
  if (wants_digests() || wants_another_run()) examine();
}

bool Auditor::objects() const { return skip_ || (alarm_ && !is_skipping()) || unshared_bad(); }

std::optional<MicrobatchRange> Auditor::unshared_bad() const {
  for (const MicrobatchRange& own : own_bad_) {
    const auto is_same = [&](auto each) { return each.begin == own.begin && each.end == own.end; };
    if (std::ranges::none_of(ledger_.bad(), is_same) && std::ranges::none_of(trial_.bad, is_same)) {
      return own;
    }
  }
  return std::nullopt;
}

void Auditor::commit_step() {
  for (const MicrobatchRange& range : trial_.bad) ledger_.add_bad(range);
  if (trial_.skip) {
    ledger_.add_skipped(step_);
    report(trial_.skip->kind, trial_.skip->evidence);
  } else if (sizes_) {
    ledger_.add_sizes(*sizes_);
  }
  if (!trial_.is_clean && first_unaudited_ == 0) first_unaudited_ = step_;
}

Registration Auditor::watch_weights(std::function<bool()> are_finite) {
  return weight_tests_.add([test = std::move(are_finite)](bool& all) { all = all && test(); });
}

bool Auditor::are_weights_finite() const {
  bool all = true;
  weight_tests_.run(all);
  return all;
}

/// A model may hold infinities from the start, as a mask does. Those say nothing.
bool Auditor::has_spoiled_weights() {
  const bool is_spoiled = had_finite_weights_ && !are_weights_finite();
  return reduce_flag(runtime_.state_group, is_spoiled, ReduceOp::max);
}

std::int64_t Auditor::step_to_keep() const noexcept {
  if (!runtime_.options.audit_roll_back) return -1;
  return first_unaudited_ > 0 ? first_unaudited_ - 1 : step_;
}

// What the program hands in.

void Auditor::skip(std::string_view reason) {
  require(!reason.empty(), "a skip needs a reason");
  if (!skip_) skip_ = truncate_reason(reason);
  is_programs_call_ = true;
}

void Auditor::own_alarm(std::string_view reason) {
  alarm(reason);
  is_programs_call_ = true;
}

void Auditor::alarm(std::string_view reason) {
  require(!reason.empty(), "an alarm needs a reason");
  if (!alarm_) alarm_ = truncate_reason(reason);
}

void Auditor::check(Buffer gradients) {
  inspect(gradients);
  if (is_finite(gradients)) return;
  note_own_non_finite();
  own_alarm("a gradient is not finite");
}

void Auditor::inspect(Buffer gradient) {
  if (miscomputes()) runtime_.failpoints.spoil(gradient);
  scan(gradient);
}

ConstBuffer Auditor::inspected(ConstBuffer gradient) {
  if (miscomputes() && gradient.count() != 0) {
    spoiled_ = device::of(gradient).allocate_scratch(gradient);
    device::copy(gradient, spoiled_.values);
    runtime_.failpoints.spoil(spoiled_.values);
    gradient = spoiled_.values;
  }
  scan(gradient);
  return gradient;
}

void Auditor::scan(ConstBuffer gradient) {
  if (wants_digests()) digest_ += digest(gradient);
  if ((wants_digests() || is_wary_) && !is_finite(gradient)) note_own_non_finite();
}

std::uint64_t Auditor::digest_of(ConstBuffer values) const { return digest(values); }
bool Auditor::are_finite(ConstBuffer values) const { return is_finite(values); }

bool Auditor::observe(double loss, double gradient_norm) {
  const int factor = runtime_.options.spike_factor;
  const StepLedger::Sizes sizes{std::abs(loss), gradient_norm};
  // The window holds one series, so of several optimizers only the first is watched.
  if (factor == 0 || sizes_ || !std::isfinite(sizes[0] + sizes[1])) return false;
  sizes_ = sizes;
  const std::optional<StepLedger::Sizes> largest = ledger_.largest();
  for (std::size_t i = 0; largest && i < sizes.size(); ++i) {
    if ((*largest)[i] == 0 || sizes[i] <= factor * (*largest)[i]) continue;
    alarm(fmt::format("the {} is {:.4g}, and was {:.4g} at most in recent steps",
                      i == 0 ? "loss" : "gradient's norm", sizes[i], (*largest)[i]));
    return true;
  }
  return false;
}

// Trials that call the body again.

Auditor::Testimonies Auditor::gather(const Runs& runs, bool lacks_digests) {
  const std::string platform = processor_model() + framework_.platform;
  const MicrobatchRange bad = unshared_bad().value_or(MicrobatchRange{});
  Testimonies all = ring().gather({.runs = runs,
                                   .platform = checksum(platform.data(), platform.size()),
                                   .first_unaudited = first_unaudited_,
                                   .bad_begin = bad.begin,
                                   .bad_end = bad.end,
                                   .alarms = alarm_.has_value(),
                                   .skips = skip_.has_value(),
                                   .is_programs_call = is_programs_call_,
                                   .is_non_finite = is_non_finite_,
                                   .lacks_digests = lacks_digests,
                                   .is_proven = is_proven_,
                                   .are_passes_like = are_passes_like_,
                                   .has_told = has_told_,
                                   .has_evicted_newcomer = has_evicted_newcomer_,
                                   .is_newcomer = is_newcomer_});
  is_proven_ = any_has(all, &Testimony::is_proven);
  are_passes_like_ = any_has(all, &Testimony::are_passes_like);
  has_told_ = any_has(all, &Testimony::has_told);
  has_evicted_newcomer_ = any_has(all, &Testimony::has_evicted_newcomer);
  std::set<std::pair<MicrobatchId, MicrobatchId>> ranges;
  for (const Testimony& each : all) ranges.emplace(each.bad_begin, each.bad_end);
  for (const auto& [begin, end] : ranges) {
    if (begin < end) trial_.bad.push_back({begin, end});
  }
  return all;
}

/// A good device gets wrong gradients from damaged weights. So before the ranks compare the runs
/// that decide a verdict, each checks its state, and has a recovery repair any damage.
void Auditor::rule_out_damage() {
  std::unique_lock lock(runtime_.state_lock, std::defer_lock);
  if (!runtime_.state_lock.is_held()) lock.lock();
  table_.verify_all();
  table_.raise_damage();
}

void Auditor::examine() {
  if (next_run_) run_again(*next_run_);  // The body has swallowed the exception.
  Runs& runs = trial_.runs;
  switch (run_) {
    case Run::ahead: runs.neighbour = digest_; run_again(Run::audited);
    case Run::neighbour: runs.neighbour = digest_; break;
    case Run::third: runs.third = digest_; break;
    case Run::again:
      runs.again = digest_;
      if (trial_.alarm) runs.first = digest_;  // The run that raised the alarm took no digest.
      break;
    default: runs.first = digest_;
  }
  if (is_replaying()) rule_out_damage();
  const Testimonies all = gather(runs, digest_ == 0);
  if (!is_replaying()) return examine_candidate(all);
  if (run_ == Run::again) return examine_repeat(all);
  if (const std::optional<Alarm> alarm = trial_.alarm) return judge_alarm(all, *alarm);
  trial_.expected = judge_audit(all).right;
  run_again(Run::last);
}

/// For a run that can commit. It returns if the run may.
void Auditor::examine_candidate(const Testimonies& all) {
  const std::vector<Runs> replicas = ring().runs_of(all);
  if (const Rank rank = first_with(all, &Testimony::skips); rank >= 0) {
    const std::string reason = runtime_.state_group.broadcast_bytes(skip_.value_or(""), rank);
    agree_to_skip(Kind::skipped, fmt::format("rank {} has asked for it: {}", rank, reason), true);
  } else if (is_skipping()) {
    // The verdict stands, whatever this run has shown.
  } else if (any_has(all, &Testimony::alarms)) {
    open_trial(all);
  } else if (run_ == Run::last) {
    confirm(replicas);
  } else if (run_ == Run::audited) {
    if (std::ranges::all_of(all, &Testimony::lacks_digests)) {
      note_unrepeatable("it hands no gradients to ReplicaOptimizer or to Step::check()");
    } else if (neighbours_agree(replicas)) {
      note_clean(all);
    } else {
      run_again(Run::again);
    }
  }
  run_ = Run::plain;
  alarm_ = skip_ = std::nullopt;
}

void Auditor::open_trial(const Testimonies& all) {
  const Rank rank = first_with(all, &Testimony::alarms);
  const Alarm alarm{runtime_.state_group.broadcast_bytes(alarm_.value_or(""), rank),
                    any_has(all, &Testimony::is_programs_call), sole_suspect(all)};
  const bool may_retry = runtime_.options.strategies.retry;
  if (!may_retry || trial_.restarts++ > most_restarts) {
    const char* why = may_retry ? "it comes and goes" : "the strategy retry is off";
    return agree_to_skip(Kind::skipped, fmt::format("{}, and {}", alarm.reason, why),
                         alarm.is_programs_call);
  }
  trial_.alarm = alarm;
  trial_.expected.clear();
  run_again(Run::again);
}

/// After a passing fault, a result commits only if another run has given it too. If several
/// replicas differ, the program does not repeat its bits, and there is nothing to confirm.
void Auditor::confirm(const std::vector<Runs>& replicas) {
  int differing = 0;
  for (std::size_t i = 0; i < trial_.expected.size(); ++i) {
    differing += replicas[i].first != trial_.expected[i] ? 1 : 0;
  }
  if (differing != 1 || ring().size() == 1 || has_given_up_) return;
  if (trial_.restarts++ > most_restarts) stop("the gradients change from one replay to the next");
  trial_.alarm.reset();
  run_again(Run::ahead);
}

void Auditor::examine_repeat(const Testimonies& all) {
  if (!trial_.alarm) run_again(Run::third);
  Alarm& alarm = *trial_.alarm;
  if (any_has(all, &Testimony::alarms)) {
    alarm.suspect = sole_suspect(all);
    if (ring().size() > 1) run_again(Run::neighbour);
    skip_for_data(alarm, "a replay has given the same, and there is no other replica to ask");
  }
  report(Kind::passing_fault, alarm.reason + ", and a replay on the same ranks has cured that",
         alarm.suspect);
  is_wary_ = is_wary_ || alarm.suspect < 0;
  for (const Runs& replica : ring().runs_of(all)) trial_.expected.push_back(replica.again);
  run_again(Run::last);
}

/// The alarm has come twice, and other replicas have now computed each share.
void Auditor::judge_alarm(const Testimonies& all, const Alarm& alarm) {
  const std::vector<Runs> replicas = ring().runs_of(all);
  if (neighbours_agree(replicas) && !std::ranges::all_of(all, &Testimony::lacks_digests)) {
    skip_for_data(alarm, "a replay has given the same, and so have other ranks");
  }
  if (!ignores_shares(replicas) && have_one_platform(all)) {
    if (run_ == Run::neighbour) run_again(Run::third);
    const Judgement judgement = judge(replicas);
    if (judgement.finding == Finding::disputed && some_neighbours_agree(replicas)) {
      stop(alarm.reason + " on one of two replicas, and no third can say which is right");
    }
    // A program may compute something extra on one rank. So a rank that is outvoted must also be
    // where the alarm comes from, or else the alarm must have gone when the ranks changed shares.
    if (judgement.finding == Finding::lasting &&
        (!any_has(all, &Testimony::alarms) ||
         ring().ranks_of(judgement.replica) == std::vector{alarm.suspect} ||
         (is_proven_ && !framework_.audits_passes))) {
      condemn(all, judgement);
    }
  }
  skip_for_data(alarm, "a replay has given the same, and the other ranks' runs blame no device");
}

void Auditor::run_again(Run run) {
  next_run_ = run;
  throw StepAborted({Cause::arithmetic, runtime_.generation, MemberId::none, -1,
                     "the step is computed again, to check its arithmetic"});
}

// Audits.

/// Acts on all four runs of an audit whose first two have differed. It returns if the step goes on.
Judgement Auditor::judge_audit(const Testimonies& all) {
  if (!have_one_platform(all)) {
    note_unrepeatable("the ranks differ in their processors, libraries or numbers of threads");
    return {Finding::unrepeatable};
  }
  const std::vector<Runs> replicas = ring().runs_of(all);
  Judgement judgement = judge(replicas);
  const int replica = judgement.replica;
  switch (judgement.finding) {
    case Finding::unlike: are_passes_like_ = false; [[fallthrough]];
    case Finding::sound: note_clean(all); break;
    case Finding::unrepeatable:
      note_unrepeatable("runs of the same share give different gradients");
      break;
    case Finding::disputed:
      if (is_proven_)
        stop("two replicas compute different gradients, and no third can say which is right");
      note_unrepeatable("the two replicas compute different gradients for the same share");
      break;
    case Finding::lasting:
      if (is_proven_) {
        // Two bad newcomers in a row are less likely than state that no newcomer gets.
        const bool is_new = all[ring().ranks_of(replica).front()].is_newcomer;
        if (!is_new || !std::exchange(has_evicted_newcomer_, true)) condemn(all, judgement);
      }
      note_unrepeatable(fmt::format(
          "{} computed other gradients than the rest from the start. Either the program depends on "
          "the rank or on state that is not protected, or that device is bad",
          ring().name_of(replica)));
      return {Finding::unrepeatable};
    case Finding::passing:
      // If a real pass is the odd one, audit() decides. Its replays may not be like it.
      if (is_replaying()) {
        report_passing(replica, "one run of an audit was outvoted");
      }
  }
  return judgement;
}

bool Auditor::is_audit_due() const noexcept {
  return is_audit_due_ && framework_.audits_passes && !is_replaying() && !wants_another_run();
}

void Auditor::audit(std::optional<std::uint64_t> own, const Repeat& repeat) {
  is_audit_due_ = false;
  const auto odd_pass = std::exchange(trial_.odd_pass, std::nullopt);
  bool lacks_digests = !own;
  const auto run = [&](int shift) {
    const std::optional<std::uint64_t> digest = repeat(shift);
    lacks_digests = lacks_digests || !digest;
    return digest.value_or(0);
  };
  Runs runs{own.value_or(0), run(1 % ring().size())};
  Testimonies all = gather(runs, lacks_digests);
  if (any_has(all, &Testimony::lacks_digests)) return;
  if (neighbours_agree(ring().runs_of(all))) {
    if (odd_pass)
      report_passing(odd_pass->first, "an audit has outvoted one pass, which was redone");
    are_passes_like_ = true;
    return note_clean(all);
  }

  runs.again = run(0);
  runs.third = run(third_shift(ring().size()));
  rule_out_damage();
  all = gather(runs, lacks_digests);
  if (any_has(all, &Testimony::lacks_digests)) return;
  const Judgement judgement = judge_audit(all);
  if (judgement.finding != Finding::passing) return;
  const std::pair first(judgement.replica, ring().runs_of(all)[judgement.replica].first);
  if (first.second == judgement.right[judgement.replica]) {
    return report_passing(judgement.replica, "one replay of an audit was outvoted");
  }
  // The real pass differs from three replays. If it gives the same digest when it is redone, it has
  // a part that they lack, such as a penalty on the weights, and was right.
  if (are_passes_like_ && first != odd_pass && trial_.restarts++ <= most_restarts) {
    trial_.odd_pass = first;
    is_audit_due_ = true;
    run_again(run_);
  }
  are_passes_like_ = false;
  note_clean(all);
}

// Verdicts.

void Auditor::note_clean(const Testimonies& all) {
  if (any_has(all, &Testimony::is_newcomer)) has_evicted_newcomer_ = false;
  is_newcomer_ = false;
  is_proven_ = trial_.is_clean = true;
  first_unaudited_ = 0;
}

void Auditor::agree_to_skip(Kind kind, std::string evidence, bool is_programs_call) {
  if (has_spoiled_weights()) {
    runtime_.machine.request_roll_back(step_ - 1);  // No member saves a state that it distrusts.
    runtime_.state_group.barrier();
    stop(fmt::format("an update before step {} has made weights non-finite, so they are not saved",
                     step_));
  }
  const int most = runtime_.options.max_skips;
  const bool is_bad = overlaps(ledger_.bad(), microbatches_) || overlaps(trial_.bad, microbatches_);
  if (most > 0 && !is_bad && ledger_.skipped_up_to(step_ - 1) >= most) {
    stop(fmt::format("step {} would be skipped like the {} before it, past --max-skips: {}", step_,
                     most, evidence));
  }
  trial_.skip = {kind, std::move(evidence), is_programs_call && !framework_.keeps_updates};
}

/// The step still runs once more, so that each rank ends it with the state of its own share.
void Auditor::skip_for_data(const Alarm& alarm, std::string_view evidence) {
  agree_to_skip(Kind::bad_data,
                fmt::format("{}; {}; the step has the microbatches [{}, {})", alarm.reason,
                            evidence, microbatches_.begin, microbatches_.end),
                alarm.is_programs_call);
  run_again(Run::last);
}

/// A program that was proven loses its proof, and gets one more audit to win it back.
void Auditor::note_unrepeatable(std::string_view why) {
  has_given_up_ = !std::exchange(is_proven_, false);
  if (std::exchange(has_told_, true)) return;
  report(Kind::not_repeatable,
         fmt::format("audits blame no device until the program repeats its own bits: {}", why));
}

void Auditor::report_passing(int replica, std::string_view evidence) {
  const std::vector<Rank> ranks = ring().ranks_of(replica);
  const bool is_named = is_proven_ && ranks.size() == 1;
  report(Kind::passing_fault, fmt::format("{}, on {}", evidence, ring().name_of(replica)),
         is_named ? ranks.front() : -1);
}

void Auditor::report(Kind kind, std::string_view evidence, Rank culprit) {
  if (runtime_.rank != 0) return;
  const MemberId member = culprit < 0 ? MemberId::none : session_.view().peer(culprit).member;
  session_.client().send(protocol::Verdict{kind, step_, member, truncate_reason(evidence)});
}

void Auditor::condemn(const Testimonies& all, const Judgement& judgement) {
  const Runs runs = ring().runs_of(all)[judgement.replica];
  std::string evidence = fmt::format(
      "{}the digest of its gradients in step {} is {:016x}, where two other replicas have got "
      "{:016x}, and it was outvoted in another run too",
      trial_.alarm ? trial_.alarm->reason + "; " : "", step_, runs.again,
      judgement.right[judgement.replica]);
  const std::vector<Rank> ranks = ring().ranks_of(judgement.replica);
  const Rank rank = ranks.front();
  const std::int64_t unaudited = all[rank].first_unaudited;
  if (unaudited > 0) evidence += fmt::format("; steps from {} on may be wrong", unaudited);
  // A wrong value spreads to the ranks that share the model, so digests cannot tell them apart.
  if (ranks.size() > 1) {
    stop(
        fmt::format("one of {} computes wrongly: {}", ring().name_of(judgement.replica), evidence));
  }

  if (runtime_.options.audit_roll_back && is_proven_ && unaudited > 0) {
    runtime_.machine.request_roll_back(unaudited - 1);
  }
  // The culprit's report will not count, so no rank ends the generation before all have judged.
  runtime_.state_group.barrier();
  runtime_.latch.raise({Cause::arithmetic, runtime_.generation, session_.view().peer(rank).member,
                        rank, truncate_reason(evidence)});
  runtime_.latch.check();
  std::abort();  // Not reached: a tripped latch throws.
}

/// The job saves its last commit and stops, with no culprit.
void Auditor::stop(const std::string& why) {
  session_.client().send(protocol::StopRequest{truncate_reason(why)});
  runtime_.latch.raise(
      {Cause::arithmetic, runtime_.generation, MemberId::none, -1, truncate_reason(why)});
  runtime_.latch.check();
  std::abort();  // Not reached: a tripped latch throws.
}

}  // namespace regroup
