#include "recovery/job/alarm_judge.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

namespace regroup {
namespace {

Rank sole_suspect(const std::vector<RunReport>& all) {
  const bool is_one = std::ranges::count(all, true, &RunReport::is_non_finite) == 1;
  return is_one ? first_with(all, &RunReport::is_non_finite) : -1;
}

/// The only replica that has a rank whose own values are not finite, or -1.
int suspect_replica(const std::vector<RunReport>& all, const ReplicaRing& ring) {
  std::set<int> replicas;
  for (Rank rank = 0; rank < std::ssize(all); ++rank) {
    if (all[rank].is_non_finite) replicas.insert(ring.replica_of(rank));
  }
  return replicas.size() == 1 ? *replicas.begin() : -1;
}

}  // namespace

void AlarmJudge::open(const RunReports& all, const std::string& own_reason) {
  const Rank rank = first_with(all, &RunReport::alarms);
  const Trial::Alarm alarm{runtime_.state_group.broadcast_bytes(own_reason, rank),
                           any_has(all, &RunReport::is_programs_call), sole_suspect(all)};
  const bool may_retry = runtime_.options.strategies.retry;
  if (!may_retry || !trial_.may_restart()) {
    const char* why = may_retry ? "it comes and goes" : "the strategy retry is off";
    return verdicts_.agree_to_skip(Verdicts::Kind::skipped,
                                   fmt::format("{}, and {}", alarm.reason, why),
                                   alarm.is_programs_call);
  }
  trial_.alarm = alarm;
  trial_.expected.clear();
  trial_.run_again(Run::again);
}

void AlarmJudge::examine_repeat(const RunReports& all, Trial::Alarm& alarm) {
  if (any_has(all, &RunReport::alarms)) {
    alarm.suspect = sole_suspect(all);
    alarm.replica = suspect_replica(all, trial_.ring());
    if (trial_.ring().size() > 1) trial_.run_again(Run::neighbour);
    verdicts_.skip_for_data(alarm,
                            "a replay has given the same, and there is no other replica to ask");
  }
  verdicts_.report(Verdicts::Kind::passing_fault,
                   alarm.reason + ", and a replay on the same ranks has cured that", alarm.suspect);
  has_unattributed_fault_ = has_unattributed_fault_ || alarm.suspect < 0;
  for (const Runs& replica : trial_.ring().runs_of(all)) trial_.expected.push_back(replica.again);
  trial_.run_again(Run::last);
}

void AlarmJudge::judge_replays(const RunReports& all, Trial::Alarm& alarm) {
  if (any_has(all, &RunReport::is_non_finite) &&
      suspect_replica(all, trial_.ring()) != alarm.replica)
    alarm.has_spread = true;
  const std::vector<Runs> replicas = trial_.ring().runs_of(all);
  if (neighbours_agree(replicas) && !std::ranges::all_of(all, &RunReport::lacks_digests)) {
    verdicts_.skip_for_data(alarm, "a replay has given the same, and so have other ranks");
  }
  if (!ignores_shares(replicas)) {
    if (trial_.run == Run::neighbour) trial_.run_again(Run::third);
    const Judgement judgement =
        have_one_platform(all) ? judge(replicas) : Judgement{Judgement::Finding::unrepeatable};
    if (judgement.finding == Judgement::Finding::unrepeatable) judge_without_bits(all, alarm);
    if (judgement.finding == Judgement::Finding::disputed) judge_disputed_alarm(all, alarm);
    // A program may compute something extra on one rank. So a replica that is outvoted must also be
    // where the alarm comes from, or else the alarm must have gone when the ranks changed shares.
    if (judgement.finding == Judgement::Finding::lasting &&
        (!any_has(all, &RunReport::alarms) || judgement.replica == alarm.replica ||
         (verdicts_.is_proven() && !framework_.audits_passes))) {
      verdicts_.blame(all, judgement);
    }
  }
  verdicts_.skip_for_data(alarm,
                          "a replay has given the same, and the other ranks' runs blame no device");
}

/// The digests decide nothing, as with kernels that do not repeat their bits. But values that are
/// not finite on one replica, and finite on the others that compute its share, need no comparison.
/// It returns if the data may be the cause.
void AlarmJudge::judge_without_bits(const RunReports& all, const Trial::Alarm& alarm) {
  const bool has_no_source =
      any_has(all, &RunReport::alarms) && !any_has(all, &RunReport::is_non_finite);
  if (alarm.replica < 0 || alarm.has_spread || has_no_source) return;
  if (trial_.ring().size() == 2) return judge_disputed_alarm(all, alarm);
  // This model repeats its bits, so the program may take its data by rank. An audit of the step's
  // last run can tell, because it gives the neighbour the very inputs of the pass.
  if (verdicts_.is_proven() && framework_.audits_passes) {
    trial_.is_audit_due = true;
  } else {
    verdicts_.blame_non_finite(all, alarm);
  }
}

/// Of two replicas, each has got other gradients than the other. It returns if that may be the
/// data.
void AlarmJudge::judge_disputed_alarm(const RunReports& all, const Trial::Alarm& alarm) {
  // An alarm that stays with one replica, whatever the share, may be a bad batch of a program that
  // takes its data by rank. That is unlikely in two steps in a row, unless a spare has got it too.
  const bool stays = alarm.replica >= 0 && suspect_replica(all, trial_.ring()) == alarm.replica;
  const bool is_repeated = stays && verdicts_.dispute().member == MemberId::none &&
                           last_staying_alarm_ == std::pair(trial_.step - 1, alarm.replica);
  const bool has_gone =
      alarm.replica >= 0 && !alarm.has_spread && !any_has(all, &RunReport::alarms);
  const bool is_device = some_neighbours_agree(trial_.ring().runs_of(all)) || is_repeated ||
                         has_gone || (verdicts_.is_proven() && !framework_.audits_passes);
  const std::string why =
      is_device ? alarm.reason + " on one of two replicas" + Verdicts::no_third : "";
  if (is_device || stays) verdicts_.ask_spare(all, alarm.suspect, why);
  if (is_device) verdicts_.stop(why);
  if (stays) last_staying_alarm_ = {trial_.step, alarm.replica};
}

}  // namespace regroup
