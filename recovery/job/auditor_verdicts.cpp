// How the Auditor carries out what it has found.

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "recovery/job/auditor.hpp"

namespace regroup {

void Auditor::note_clean(const Testimonies& all) {
  if (any_has(all, &Testimony::is_newcomer)) has_evicted_newcomer_ = false;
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

void Auditor::agree_to_skip(Kind kind, std::string evidence, bool is_programs_call) {
  if (weights_.are_spoiled()) {
    runtime_.machine.request_roll_back(step_ - 1);  // No member saves a state that it distrusts.
    runtime_.state_group.barrier();
    stop(fmt::format("an update before step {} has made weights non-finite, so they are not saved",
                     step_));
  }
  const int most = runtime_.options.max_skips;
  const bool is_bad = is_among(ledger_.bad()) || is_among(trial_.bad);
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
  Rank rank = ranks.front();
  if (ranks.size() > 1) {
    // A wrong value spreads to the ranks that share the model, so their gradients are all wrong.
    const std::string name = ring().name_of(judgement.replica);
    const int count = ring().size();
    const int third = (judgement.replica + count - third_shift(count)) % count;
    const bool is_right = ring().runs_of(all)[third].third == judgement.right[judgement.replica];
    rank = is_right ? ring().first_wrong(judgement.replica, trial_.again, trial_.third) : -1;
    if (rank < 0) stop(fmt::format("one of {} computes wrongly: {}", name, evidence));
    evidence += fmt::format("; of {}, it alone made a wrong value before it received one", name);
  }
  evict(session_.view().peer(rank).member, rank, all[rank].first_unaudited, std::move(evidence));
}

/// Two replicas disagree. If they are two ranks, this ends the generation: a spare takes the place
/// of `aside`, and the step is redone. With no spare the job stops for `why`, unless that is empty.
/// If the spare has been asked, this evicts the rank that it has outvoted, or else returns.
void Auditor::ask_spare(const Testimonies& all, Rank aside, const std::string& why) {
  if (all.size() != 2 || aside < 0) return;
  if (dispute_.step == 0) {
    const Testimony& own = all[aside];
    dispute_ = {.step = step_,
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
            step_));
}

/// The step could commit with the spare, so the member that has stood aside was the wrong one.
void Auditor::settle_dispute() {
  const Dispute dispute = std::exchange(dispute_, {});
  if (dispute.member == MemberId::none || is_skipping()) return;
  if (!dispute.has_alarmed && !trial_.is_clean) return;
  evict(dispute.member, dispute.rank, dispute.first_unaudited,
        fmt::format("its gradients in step {} {}, where those of the other rank and a spare {}",
                    step_, dispute.has_alarmed ? "were not finite" : "differed",
                    dispute.has_alarmed ? "are" : "agree"));
}

void Auditor::evict(MemberId member, Rank rank, std::int64_t unaudited, std::string evidence) {
  dispute_ = {};
  if (unaudited > 0) evidence += fmt::format("; steps from {} on may be wrong", unaudited);
  if (runtime_.options.audit_roll_back && is_proven_ && unaudited > 0) {
    runtime_.machine.request_roll_back(unaudited - 1);
  }
  // The culprit's report will not count, so no rank ends the generation before all have judged.
  runtime_.state_group.barrier();
  end_generation(member, rank, evidence);
}

/// The job saves its last commit and stops, with no culprit.
void Auditor::stop(const std::string& why) {
  session_.client().send(protocol::StopRequest{truncate_reason(why)});
  end_generation(MemberId::none, -1, why);
}

void Auditor::end_generation(MemberId culprit, Rank rank, std::string_view evidence) {
  runtime_.latch.raise(
      {Cause::arithmetic, runtime_.generation, culprit, rank, truncate_reason(evidence)});
  runtime_.latch.check();
  std::abort();  // Not reached: a tripped latch throws.
}

}  // namespace regroup
