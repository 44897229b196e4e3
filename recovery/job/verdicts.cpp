#include "recovery/job/verdicts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <utility>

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

}  // namespace

void Verdicts::begin_step(bool is_first) {
  if (is_first) {
    has_given_up_ = false;
    weights_.note_start();
  }
  if (dispute_.step != trial_.step) dispute_ = {};
  const auto is_aside = [this](const auto& slot) { return slot.peer.member == dispute_.member; };
  if (std::ranges::any_of(session_.view().ranks, is_aside)) dispute_.member = MemberId::none;
  if (dispute_.step != 0 && trial_.ring().size() == 1)
    stop("no spare has come to settle a dispute");
  if (first_unaudited_ >= trial_.step) first_unaudited_ = 0;  // The job has rolled back.
}

void Verdicts::commit_step() {
  for (const MicrobatchRange& range : trial_.bad) ledger_.add_bad(range);
  if (trial_.skip) {
    ledger_.add_skipped(trial_.step);
    report(trial_.skip->kind, trial_.skip->evidence);
  }
  if (trial_.had_wrong_sums) {
    report(Kind::passing_fault, "a reduction has failed its checksum, and a replay has cured that");
  }
  if (!trial_.is_clean && first_unaudited_ == 0) first_unaudited_ = trial_.step;
}

std::optional<MicrobatchRange> Verdicts::unshared_bad() const {
  for (const MicrobatchRange& own : own_bad_) {
    const auto is_same = [&](auto each) { return each.begin == own.begin && each.end == own.end; };
    if (std::ranges::none_of(ledger_.bad(), is_same) && std::ranges::none_of(trial_.bad, is_same)) {
      return own;
    }
  }
  return std::nullopt;
}

RunReports Verdicts::gather(const Runs& runs, bool lacks_digests) {
  const std::string platform = processor_model() + framework_.platform;
  const MicrobatchRange bad = unshared_bad().value_or(MicrobatchRange{});
  RunReports all = trial_.ring().gather({.runs = runs,
                                         .platform = checksum(platform.data(), platform.size()),
                                         .first_unaudited = first_unaudited_,
                                         .bad_begin = bad.begin,
                                         .bad_end = bad.end,
                                         .dispute = dispute_,
                                         .alarms = own_.alarm.has_value(),
                                         .skips = own_.skip.has_value(),
                                         .is_programs_call = own_.is_programs_call,
                                         .is_non_finite = own_.is_non_finite,
                                         .lacks_digests = lacks_digests,
                                         .is_proven = is_proven_,
                                         .are_passes_like = are_passes_like_,
                                         .has_told = has_told_,
                                         .has_evicted_newcomer = has_evicted_newcomer_,
                                         .is_newcomer = is_newcomer_});
  is_proven_ = any_has(all, &RunReport::is_proven);
  are_passes_like_ = any_has(all, &RunReport::are_passes_like);
  has_told_ = any_has(all, &RunReport::has_told);
  has_evicted_newcomer_ = any_has(all, &RunReport::has_evicted_newcomer);
  std::set<std::pair<MicrobatchId, MicrobatchId>> ranges;
  for (const RunReport& each : all) {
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
void Verdicts::rule_out_damage() {
  std::unique_lock lock(runtime_.state_lock, std::defer_lock);
  if (!runtime_.state_lock.is_held()) lock.lock();
  table_.verify_all();
  table_.raise_damage();
}

void Verdicts::note_clean(const RunReports& all) {
  if (any_has(all, &RunReport::is_newcomer)) has_evicted_newcomer_ = false;
  // The rank that has stayed may have been the wrong one, and be right again by now.
  if (dispute_.step != 0 && !dispute_.has_alarmed &&
      all[dispute_.rank].runs.neighbour == dispute_.runs.third &&
      all[dispute_.rank == 0 ? 1 : 0].runs.neighbour == dispute_.runs.again) {
    dispute_ = {};
  }
  is_newcomer_ = false;
  is_proven_ = trial_.is_clean = true;
  first_unaudited_ = 0;
}

void Verdicts::agree_to_skip(Kind kind, std::string evidence, bool is_programs_call) {
  if (weights_.are_spoiled()) {
    runtime_.machine.request_roll_back(trial_.step -
                                       1);  // No member saves a state that it distrusts.
    runtime_.state_group.barrier();
    stop(fmt::format("an update before step {} has made weights non-finite, so they are not saved",
                     trial_.step));
  }
  const int most = runtime_.options.max_skips;
  const bool is_bad = trial_.is_among(ledger_.bad()) || trial_.is_among(trial_.bad);
  if (most > 0 && !is_bad && ledger_.skipped_up_to(trial_.step - 1) >= most) {
    stop(fmt::format("step {} would be skipped like the {} before it, past --max-skips: {}",
                     trial_.step, most, evidence));
  }
  trial_.skip = {kind, std::move(evidence), is_programs_call && !framework_.keeps_updates};
}

/// The step still runs once more, so that each rank ends it with the state of its own share.
void Verdicts::skip_for_data(const Trial::Alarm& alarm, std::string_view evidence) {
  agree_to_skip(Kind::bad_data,
                fmt::format("{}; {}; the step has the microbatches [{}, {})", alarm.reason,
                            evidence, trial_.microbatches.begin, trial_.microbatches.end),
                alarm.is_programs_call);
  trial_.run_again(Run::last);
}

/// A program that was proven loses its proof, and gets one more audit to win it back.
void Verdicts::note_unrepeatable(std::string_view why) {
  has_given_up_ = !std::exchange(is_proven_, false);
  if (std::exchange(has_told_, true)) return;
  report(Kind::not_repeatable,
         fmt::format("audits blame no device until the program repeats its own bits: {}", why));
}

void Verdicts::report_passing(int replica, std::string_view evidence) {
  const std::vector<Rank> ranks = trial_.ring().ranks_of(replica);
  const bool is_named = is_proven_ && ranks.size() == 1;
  report(Kind::passing_fault, fmt::format("{}, on {}", evidence, trial_.ring().name_of(replica)),
         is_named ? ranks.front() : -1);
}

void Verdicts::report(Kind kind, std::string_view evidence, Rank culprit) {
  if (runtime_.rank != 0) return;
  const MemberId member = culprit < 0 ? MemberId::none : session_.view().peer(culprit).member;
  session_.client().send(protocol::Verdict{kind, trial_.step, member, truncate_reason(evidence)});
}

void Verdicts::blame(const RunReports& all, const Judgement& judgement) {
  const Runs runs = trial_.ring().runs_of(all)[judgement.replica];
  std::string evidence = fmt::format(
      "{}the digest of its gradients in step {} is {:016x}, where two other replicas have got "
      "{:016x}, and it was outvoted in another run too",
      trial_.alarm ? trial_.alarm->reason + "; " : "", trial_.step, runs.again,
      judgement.right[judgement.replica]);
  const std::vector<Rank> ranks = trial_.ring().ranks_of(judgement.replica);
  Rank rank = ranks.front();
  if (ranks.size() > 1) {
    // A wrong value spreads to the ranks that share the model, so their gradients are all wrong.
    const std::string name = trial_.ring().name_of(judgement.replica);
    const int count = trial_.ring().size();
    const int third = (judgement.replica + count - third_shift(count)) % count;
    const bool is_right =
        trial_.ring().runs_of(all)[third].third == judgement.right[judgement.replica];
    rank = is_right ? trial_.ring().first_wrong(judgement.replica, trial_.again, trial_.third) : -1;
    if (rank < 0) stop(fmt::format("one of {} computes wrongly: {}", name, evidence));
    evidence += fmt::format("; of {}, it alone made a wrong value before it received one", name);
  }
  evict(session_.view().peer(rank).member, rank, all[rank].first_unaudited, std::move(evidence));
}

/// Only one replica's values are not finite. If that outlasts an eviction in the same step, the
/// program takes its data by rank, and this returns. A dispute with no member remembers the
/// eviction.
void Verdicts::blame_non_finite(const RunReports& all, const Trial::Alarm& alarm) {
  if (dispute_.step != 0) return;
  const std::string evidence = fmt::format(
      "{}; in step {}, the values of {} were not finite twice, where two other replicas have got "
      "finite ones for the same microbatches",
      alarm.reason, trial_.step, trial_.ring().name_of(alarm.replica));
  if (alarm.suspect < 0) stop(evidence);
  evict(session_.view().peer(alarm.suspect).member, alarm.suspect,
        all[alarm.suspect].first_unaudited, evidence, {.step = trial_.step, .has_alarmed = true});
}

/// Two replicas disagree. If they are two ranks, this ends the generation: a spare takes the place
/// of `aside`, and the step is redone. With no spare the job stops for `why`, unless that is empty.
/// If the spare has been asked, this evicts the rank that it has outvoted, or else returns.
void Verdicts::ask_spare(const RunReports& all, Rank aside, const std::string& why) {
  if (all.size() != 2 || aside < 0) return;
  if (dispute_.step == 0) {
    const RunReport& own = all[aside];
    dispute_ = {.step = trial_.step,
                .runs = own.runs,
                .first_unaudited = own.first_unaudited,
                .member = session_.view().peer(aside).member,
                .rank = aside,
                .has_alarmed = trial_.alarm.has_value(),
                .is_newcomer = own.is_newcomer};
    session_.client().send(protocol::StopRequest{truncate_reason(why), dispute_.member});
    runtime_.state_group.barrier();  // Both ranks must remember the dispute.
    end_generation(MemberId::none, -1, "two ranks compute different gradients");
  }
  // A member that was never audited may have lacked the same state as the spare does.
  if (dispute_.member == MemberId::none || dispute_.is_newcomer || trial_.alarm) return;
  const Runs& spare = all[dispute_.rank].runs;
  if (spare.again != dispute_.runs.again || spare.third != dispute_.runs.third) return;
  const Rank rank = 1 - dispute_.rank;
  evict(session_.view().peer(rank).member, rank, all[rank].first_unaudited,
        fmt::format(
            "its gradients in step {} differ, where those of the other rank and a spare agree",
            trial_.step));
}

/// The step could commit with the spare, so the member that has stood aside was the wrong one.
void Verdicts::settle_dispute() {
  const Dispute dispute = std::exchange(dispute_, {});
  if (dispute.member == MemberId::none || trial_.skip) return;
  if (!dispute.has_alarmed && !trial_.is_clean) return;
  evict(dispute.member, dispute.rank, dispute.first_unaudited,
        fmt::format("its gradients in step {} {}, where those of the other rank and a spare {}",
                    trial_.step, dispute.has_alarmed ? "were not finite" : "differed",
                    dispute.has_alarmed ? "are" : "agree"));
}

void Verdicts::evict(MemberId member, Rank rank, std::int64_t unaudited, std::string evidence,
                     const Dispute& next) {
  dispute_ = next;
  if (unaudited > 0) evidence += fmt::format("; steps from {} on may be wrong", unaudited);
  if (runtime_.options.audit_roll_back && is_proven_ && unaudited > 0) {
    runtime_.machine.request_roll_back(unaudited - 1);
  }
  // The culprit's report will not count, so no rank ends the generation before all have judged.
  runtime_.state_group.barrier();
  end_generation(member, rank, evidence);
}

/// The job saves its last commit and stops, with no culprit.
void Verdicts::stop(const std::string& why) {
  session_.client().send(protocol::StopRequest{truncate_reason(why)});
  end_generation(MemberId::none, -1, why);
}

void Verdicts::end_generation(MemberId culprit, Rank rank, std::string_view evidence) {
  runtime_.latch.raise(
      {Cause::arithmetic, runtime_.generation, culprit, rank, truncate_reason(evidence)});
  runtime_.latch.check();
  std::abort();  // Not reached: a tripped latch throws.
}

}  // namespace regroup
