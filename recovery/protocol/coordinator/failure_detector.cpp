#include "recovery/protocol/coordinator/failure_detector.hpp"

#include <algorithm>

#include "recovery/protocol/planner/host_loss_risk.hpp"
#include "src/base/units.hpp"

namespace regroup::protocol {

void FailureDetector::note_step(std::int64_t step, Time now) {
  if (step <= furthest_step_) return;
  furthest_step_ = step;
  furthest_step_at_ = now;
  if (!first_step_) first_step_ = {step, now};
}

bool FailureDetector::hold_last_copy(const std::set<MemberId>& ids) const {
  if (!state_.has_stepped || !members_.has_view()) return false;
  View view = view_before_repair_.value_or(members_.view());
  view.shape = members_.shape().value_or(view.shape);
  const auto is_alive = [&](MemberId id) { return members_.contains(id); };
  const auto is_present = [&](MemberId id) { return is_alive(id) && !ids.contains(id); };
  return needs_absent_members(view, members_.states(), policy_.replicas, is_alive, is_present);
}

Duration FailureDetector::outage_timeout() const {
  Duration at_stake{};
  if (first_step_) {
    const auto steps = static_cast<double>(furthest_step_ - first_step_->step + 1);
    const auto every = static_cast<double>(policy_.checkpoint_every);
    const double share = every > 0 ? std::min(every / steps, 1.0) : 1;
    at_stake = std::chrono::duration_cast<Duration>((furthest_step_at_ - first_step_->at) * share);
  }
  return std::clamp(at_stake, policy_.min_outage_timeout(), policy_.join_timeout);
}

/// A member on another machine gets extra time, because it has to reconnect after an outage.
Duration FailureDetector::silence_limit(const Member& member) const {
  return policy_.heartbeat_timeout + policy_.heartbeat_interval() +
         (is_on_loopback(member.hello.peer.endpoint) ? Duration() : 2 * policy_.redial_time());
}

std::vector<Exclusion> FailureDetector::find_silent(bool has_lease_store, Time now) {
  // Members that fall silent together sent their last heartbeats at different moments. So those
  // that are halfway to the limit count as `quiet`, and are judged together with the overdue.
  std::vector<Exclusion> overdue;
  std::set<MemberId> quiet;
  Duration longest{};
  for (const auto& [id, member] : members_) {
    const Duration silence = now - member.last_heard;
    const Duration limit = silence_limit(member);
    if (silence > limit) overdue.push_back({id, Cause::frozen});
    if (!member.is_needed() || silence <= limit / 2) continue;
    quiet.insert(id);
    longest = std::max(longest, silence);
  }
  const bool stood_aside = std::exchange(stands_aside_, false);
  if (!quiet.empty()) links_.reset_after_outage();
  const bool have_last_copy = !quiet.empty() && hold_last_copy(quiet);
  const bool are_needed = have_last_copy || 2 * std::ssize(quiet) > members_.participants();
  // If the other side of a partition has a whole copy, it must get the chance to elect a
  // coordinator before this side goes back to a checkpoint.
  const Duration timeout =
      outage_timeout() + (have_last_copy && has_lease_store ? policy_.election_time() : Duration());
  if (are_needed && longest < timeout) {
    // The members will not all come back at the same moment either.
    waiting_until_ = now + policy_.heartbeat_timeout;
    stands_aside_ = !overdue.empty();
    if (stands_aside_ && !stood_aside) {
      out_.warn("{} of {} members are silent, and the job needs them; waiting up to {}",
                quiet.size(), members_.participants(), format_duration(timeout));
    }
  } else if (are_needed) {
    waiting_until_ = {};
  }
  if (is_waiting(now)) return {};

  for (Exclusion& silent : overdue) {
    if (have_last_copy) note_abandoned_copy();
    silent.saves = have_last_copy && quiet.contains(silent.member);
    silent.evidence = fmt::format("silent for {} (limit {})",
                                  format_duration(now - members_.at(silent.member).last_heard),
                                  format_duration(policy_.heartbeat_timeout));
  }
  return overdue;
}

std::vector<Exclusion> FailureDetector::find_overdue(Phase phase, Time phase_began,
                                                     Time now) const {
  std::vector<Exclusion> overdue;
  for (const auto& [id, member] : members_) {
    if (member.offered_at && now > *member.offered_at + policy_.join_timeout) {
      overdue.push_back({id, Cause::timeout, "it has not reached the job's steps"});
    } else if (phase == Phase::saving && member.participant && !member.saved &&
               now > std::max(phase_began, member.wrote_at) + policy_.op_timeout) {
      overdue.push_back({id, Cause::timeout, "it has not finished saving"});
    }
  }
  return overdue;
}

/// Until its lease expires, an excluded member could tell a successor that the old view is current.
FailureDetector::Fence FailureDetector::fence() const {
  // A rank that has reported casts no more votes, which halts its whole generation.
  const bool is_halted = members_.any([](const Member& member) { return member.rank >= 0; });
  Fence fence;
  for (const auto& [id, unfenced] : unfenced_) {
    fence.at = std::max(fence.at, unfenced.lease_expiry);
    if (unfenced.had_rank && !is_halted) fence.may_be_training = true;
  }
  // A local peer may yet kill those ranks, and report their deaths.
  if (fence.may_be_training) fence.at += policy_.heartbeat_timeout;
  return fence;
}

/// A process can only be killed from its own machine, which need not be the coordinator's.
void FailureDetector::request_kill(const Peer& peer, Time now) {
  out_.kills.push_back(peer);
  const Member* killer = nullptr;
  for (const auto& [id, member] : members_) {
    if (id == peer.member || !member.hello.peer.shares_machine_with(peer)) continue;
    // A local peer that is silent too has probably been cut off together with the victim.
    if (now > member.last_heard + policy_.heartbeat_timeout / 2) continue;
    if (killer == nullptr || member.last_heard > killer->last_heard) killer = &member;
  }
  if (killer != nullptr) out_.send(killer->id(), Kill{peer.member, peer.liveness_lock});
}

}  // namespace regroup::protocol
