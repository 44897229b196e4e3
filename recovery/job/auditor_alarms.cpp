// How the Auditor gathers testimony, and follows an alarm up with more calls of the body.

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <utility>

#include "recovery/job/auditor.hpp"
#include "src/base/checksum.hpp"

namespace regroup {
namespace {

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

Rank sole_suspect(const std::vector<Testimony>& all) {
  const bool is_one = std::ranges::count(all, true, &Testimony::is_non_finite) == 1;
  return is_one ? first_with(all, &Testimony::is_non_finite) : -1;
}

/// The only replica that has a rank whose own values are not finite, or -1.
int suspect_replica(const std::vector<Testimony>& all, const ReplicaRing& ring) {
  std::set<int> replicas;
  for (Rank rank = 0; rank < std::ssize(all); ++rank) {
    if (all[rank].is_non_finite) replicas.insert(ring.replica_of(rank));
  }
  return replicas.size() == 1 ? *replicas.begin() : -1;
}

}  // namespace

Auditor::Testimonies Auditor::gather(const Runs& runs, bool lacks_digests) {
  const std::string platform = processor_model() + framework_.platform;
  const MicrobatchRange bad = unshared_bad().value_or(MicrobatchRange{});
  Testimonies all = ring().gather({.runs = runs,
                                   .platform = checksum(platform.data(), platform.size()),
                                   .first_unaudited = first_unaudited_,
                                   .bad_begin = bad.begin,
                                   .bad_end = bad.end,
                                   .dispute = dispute_,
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
  for (const Testimony& each : all) {
    ranges.emplace(each.bad_begin, each.bad_end);
    if (each.dispute.step != 0) dispute_ = each.dispute;
  }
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
    case Run::third:
      runs.third = digest_;
      trial_.third = runtime_.comm.exchanges().close();
      break;
    case Run::again:
      runs.again = digest_;
      trial_.again = runtime_.comm.exchanges().close();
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
  settle_dispute();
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
    alarm.replica = suspect_replica(all, ring());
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
    if (judgement.finding == Finding::disputed) judge_disputed_alarm(all, alarm);
    // A program may compute something extra on one rank. So a replica that is outvoted must also be
    // where the alarm comes from, or else the alarm must have gone when the ranks changed shares.
    if (judgement.finding == Finding::lasting &&
        (!any_has(all, &Testimony::alarms) || judgement.replica == alarm.replica ||
         (is_proven_ && !framework_.audits_passes))) {
      condemn(all, judgement);
    }
  }
  skip_for_data(alarm, "a replay has given the same, and the other ranks' runs blame no device");
}

/// Of two replicas, each has got other gradients than the other. It returns if that may be the
/// data.
void Auditor::judge_disputed_alarm(const Testimonies& all, const Alarm& alarm) {
  // An alarm that stays with one replica, whatever the share, may be a bad batch of a program that
  // takes its data by rank. That is unlikely in two steps in a row, unless a spare has got it too.
  const bool stays = alarm.replica >= 0 && suspect_replica(all, ring()) == alarm.replica;
  const bool is_repeated = stays && dispute_.member == MemberId::none &&
                           last_staying_alarm_ == std::pair(step_ - 1, alarm.replica);
  const bool is_device = some_neighbours_agree(ring().runs_of(all)) || is_repeated ||
                         (is_proven_ && !framework_.audits_passes);
  const std::string why = is_device ? alarm.reason + " on one of two replicas" + no_third : "";
  if (is_device || stays) ask_spare(all, alarm.suspect, why);
  if (is_device) stop(why);
  if (stays) last_staying_alarm_ = {step_, alarm.replica};
}

void Auditor::run_again(Run run) {
  next_run_ = run;
  throw StepAborted({Cause::arithmetic, runtime_.generation, MemberId::none, -1,
                     "the step is computed again, to check its arithmetic"});
}

}  // namespace regroup
