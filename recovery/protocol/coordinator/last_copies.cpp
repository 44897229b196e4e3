// How the coordinator keeps a member that fails, hangs or falls silent from taking committed steps
// with it.

#include <fmt/core.h>

#include <algorithm>

#include "recovery/protocol/coordinator/coordinator.hpp"
#include "recovery/protocol/planner/host_loss_risk.hpp"
#include "src/base/units.hpp"
#include "src/mesh/group_rule.hpp"

namespace regroup::protocol {

/// Whether the job has committed steps, and would have no copy of them without these members.
bool Coordinator::depends_on(const std::set<MemberId>& ids) const {
  View view = view_before_repair_.value_or(view_);
  view.shape = members_.shape().value_or(view.shape);
  if (!replicated_.has_stepped || view.world() == 0 || !fits(view.shape, view.world()))
    return false;
  const auto is_dead = [&](MemberId id) { return members_.find(id) == nullptr; };
  const auto is_gone = [&](MemberId id) { return is_dead(id) || ids.contains(id); };
  const std::vector<StateDeclaration> states = members_.states();
  return loses_state(view, states, policy().replicas, is_gone) &&
         !loses_state(view, states, policy().replicas, is_dead);
}

// Exceptions.

void Coordinator::handle(Member& member, const ProgramFailure& failure) {
  furthest_step_ = std::max(furthest_step_, failure.step);
  if (failure.site != ProgramFailure::Site::update) {
    member.failure = failure;
    return;
  }
  exclude(member.id(), Cause::died, failure.text);
  advance();
}

/// All have reported. Returns false if it has sent a member away, which calls for a new look.
bool Coordinator::settle_failures(std::span<const Survivor> survivors) {
  std::vector<Member*> failed;
  bool has_finisher = false;
  for (auto& [id, member] : members_) {
    if (!member.participant || !member.report) continue;
    has_finisher = has_finisher || member.has_finished() || member.report->retired;
    if (member.failure) failed.push_back(&member);
  }
  if (failed.empty()) return true;
  Member& first = *failed.front();
  const ProgramFailure failure = first.failure.value();
  if (has_finisher) {
    // The others' steps are over, so no decision would have anyone save.
    exclude(first.id(), Cause::died, failure.text, Parting::saves);
    return false;
  }
  if (failed.size() == 1 && first.leaving) return true;

  const Position position = agreed_position(survivors);
  const bool has_followed = failed.size() > 1 || last_failure_ == position;
  if (stop_request_.empty() &&
      (has_followed || failure.site == ProgramFailure::Site::between_calls)) {
    stop_request_ = fmt::format("{} has failed{}: {}", first.name(),
                                has_followed ? ", like another" : " between calls", failure.text);
  }
  if (!stop_request_.empty()) {
    undo_opening(position);
    return true;
  }
  last_failure_ = position;
  if (depends_on({first.id()})) {
    members_.mark_leaving(first);
    return true;
  }
  exclude(first.id(), Cause::died, failure.text);
  return false;
}

/// A member that has failed between two calls is behind those that have begun the next, and cannot
/// follow. They go back to it if they can, so that its state counts.
void Coordinator::undo_opening(Position position) {
  std::vector<Report*> ahead;
  for (auto& [id, member] : members_) {
    Report* report = member.report ? &*member.report : nullptr;
    if (report == nullptr || !report->progress || report->progress->committed != position) continue;
    if (!report->can_undo_opening || member.failure) return;
    ahead.push_back(report);
  }
  ending_.undoes_opening = true;
  for (Report* report : ahead) report->progress = {position.before_opening()};
}

// Silence.

/// Eviction is a means to go on, and none if it loses steps or most of the job.
void Coordinator::watch_silence() {
  const Policy& limits = policy();
  std::set<MemberId> overdue;
  std::set<MemberId> quiet;  // Members that fall silent together were not all heard at one instant.
  Duration longest{};
  for (const auto& [id, member] : members_) {
    const Duration silence = now_ - member.last_heard;
    const Duration limit = silence_limit(member);
    if (silence > limit) overdue.insert(id);
    if (!member.participant || member.has_finished() || silence <= limit / 2) continue;
    quiet.insert(id);
    longest = std::max(longest, silence);
  }
  const bool was_waiting = std::exchange(stands_aside_, false);
  if (!quiet.empty()) links_.reset_after_outage();
  const bool is_needed = !quiet.empty() && depends_on(quiet);
  const bool is_most = 2 * std::ssize(quiet) > members_.participants();
  // A side that has a whole copy must get its turn before this one goes back to a checkpoint.
  const Duration patience =
      patience_with_silence() + (is_needed && epoch_record_ ? limits.election_time() : Duration());
  if ((is_needed || is_most) && longest < patience) {
    lenient_until_ = now_ + limits.heartbeat_timeout;  // Nor will they all wake at one instant.
    stands_aside_ = !overdue.empty();
    if (stands_aside_ && !was_waiting) {
      note(true,
           fmt::format("{} of {} members are silent, and the job needs them; waiting up to {}",
                       quiet.size(), members_.participants(), format_duration(patience)));
    }
  } else if (is_needed || is_most) {
    lenient_until_ = {};
  }
  if (overdue.empty() || now_ < lenient_until_) return;

  has_sleepers_ = has_sleepers_ || is_needed;
  for (const MemberId id : overdue) {
    const Duration silence = now_ - members_.find(id)->last_heard;
    exclude(id, Cause::frozen,
            fmt::format("silent for {} (limit {})", format_duration(silence),
                        format_duration(limits.heartbeat_timeout)),
            is_needed && quiet.contains(id) ? Parting::saves : Parting::killed);
  }
  advance();
}

/// After an outage, a member on another machine needs a moment to call again.
Duration Coordinator::silence_limit(const Member& member) const {
  const Policy& limits = policy();
  return limits.heartbeat_timeout + limits.heartbeat_interval() +
         (is_on_loopback(member.hello.peer.endpoint) ? Duration() : 2 * limits.redial_time());
}

/// As long as the steps at stake have taken.
Duration Coordinator::patience_with_silence() const {
  Duration at_stake{};
  if (first_step_) {
    const auto steps = static_cast<double>(furthest_step_ - first_step_->step + 1);
    const auto every = static_cast<double>(policy().checkpoint_every);
    const double share = every > 0 ? std::min(every / steps, 1.0) : 1;
    at_stake = std::chrono::duration_cast<Duration>((last_step_at_ - first_step_->at) * share);
  }
  return std::clamp(at_stake, policy().least_patience(), policy().join_timeout);
}

void Coordinator::note_step(std::int64_t step) {
  if (step <= furthest_step_) return;
  furthest_step_ = step;
  last_step_at_ = now_;
  if (!first_step_) first_step_ = {step, now_};
}

// Members that cannot come to a report.

/// A stop needs every member's report, and the grace period will not wait for those that are in a
/// long computation. Neither will it for leavers that the job cannot do without.
void Coordinator::watch_grace_period() {
  if (phase_ != Phase::collecting || !urgent_since_ || members_.all_reported() ||
      now_ <= *urgent_since_ + policy().grace_period * 3 / 5) {
    return;
  }
  std::set<MemberId> leavers;
  for (const auto& [id, member] : members_) {
    if (member.asks_to_leave) leavers.insert(id);
  }
  if (replicated_.stopping || depends_on(leavers)) {
    have_all_save("the job was asked to stop, and no step boundary came");
  }
}

/// Each member saves its last commit by itself, on another thread if need be.
void Coordinator::have_all_save(std::string why) {
  finish({.reason = Terminated::Reason::stopped, .message = std::move(why), .save = true});
}

}  // namespace regroup::protocol
