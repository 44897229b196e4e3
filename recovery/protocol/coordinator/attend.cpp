// How the coordinator deals with single members, and with deadlines.

#include <fmt/core.h>

#include <algorithm>

#include "recovery/protocol/coordinator/coordinator.hpp"
#include "src/base/units.hpp"

namespace regroup::protocol {

using Reason = Terminated::Reason;

/// A newcomer that differs is refused. If a rank differs, nobody can tell which is right.
bool Coordinator::conforms(const Member& member, const Declaration& declaration) {
  const auto differs = members_.compare(declaration, member.participant);
  if (!differs) return true;
  if (member.participant) {
    finish({Reason::mismatch, fmt::format("on {}, {}", member.name(), *differs)});
  } else {
    dismiss(member.id(), End::refusal(*differs));
  }
  return false;
}

/// Sends away spares that want to go, and moves on those that the job has left behind.
void Coordinator::tend_spares() {
  std::vector<std::pair<MemberId, End>> dismissals;
  for (const MemberId id : members_.spares()) {
    Member& member = *members_.find(id);
    if (member.leaving) {
      dismissals.emplace_back(
          id, member.failure ? End{Reason::failed, member.failure->text}
                             : End{Reason::drained, "this member has left the job, as asked"});
      continue;
    }
    if (!member.report) continue;
    const Report& report = *member.report;
    const bool is_behind = !report.declaration.complete && replicated_.has_stepped;
    if (const auto differs = members_.compare(report.declaration, false)) {
      dismissals.emplace_back(id, End::refusal(*differs));
    } else if (is_behind && report.activity == Activity::raw) {
      dismissals.emplace_back(id, End::refusal("it runs start-up collectives that the others are "
                                               "long past; put them in Job::once()"));
    } else if (is_behind) {
      // It is stuck in a start-up section. It keeps its place, and skips ahead to the steps: even
      // if no rank is left, as other newcomers may have skipped that section already.
      member.report.reset();
      offer(member, {view_.generation, members_.shape(), 0, Offer::same_rank, Position{1, 0}});
    }
  }
  for (auto& [id, end] : dismissals) dismiss(id, std::move(end));
}

void Coordinator::send_offers(const Invitations& invitations) {
  for (const auto& [id, invitation] : invitations.offers) {
    Member& member = *members_.find(id);
    if (invitation.rank == Offer::same_rank) {
      members_.withdraw_report(member);
      send(id, invitation);
      continue;
    }
    const Mesh mesh(invitation.world, invitation.shape.value_or(MeshShape{}));
    member.model_coords = model_coords_of(mesh, invitation.rank);
    member.initial_rank = invitation.rank;
    send_start_up_log(id);
    offer(member, invitation);
  }
}

void Coordinator::offer(Member& member, Offer offer) {
  member.offered_at = now_;
  send(member.id(), std::move(offer));
}

void Coordinator::send_start_up_log(MemberId id) {
  if (!start_up_log_.entries.empty()) send(id, start_up_log_);
}

PeerList Coordinator::peer_list() const {
  PeerList peer_list{succession(view_)};
  std::erase_if(peer_list.peers,
                [&](const Peer& peer) { return members_.find(peer.member) == nullptr; });
  return peer_list;
}

void Coordinator::exclude(MemberId id, Cause cause, std::string evidence, Parting parting) {
  const Member* member = members_.find(id);
  if (member == nullptr) return;
  const Fault fault{cause, view_.generation, id, member->rank, std::move(evidence)};
  const bool needed = member->participant && !member->has_finished();
  const bool has_exited = member->has_finished() && cause == Cause::died;  // As it may.
  if (phase_ == Phase::gathering && member->rank >= 0) absent_initial_members_.insert(member->rank);
  if (!has_exited) members_.record_failure(*member, view_.generation);
  send(id, End{Reason::evicted, "this member was evicted: " + to_string(fault),
               parting == Parting::saves});
  if (cause != Cause::died) {
    if (needed) unfenced_[id] = {member->last_heard + policy().heartbeat_timeout, fault.rank >= 0};
    if (parting == Parting::killed) expel(member->hello.peer);
  }
  members_.remove(id);
  links_.forget(id);
  may_grow_ = true;

  const bool interrupts = needed && phase_ != Phase::saving;
  if (interrupts ? ending_.fault && !is_loss(cause) : !has_exited) record(fault);
  // Those that it has held up beyond the library's reach get their time again.
  if (cause == Cause::hung && ending_.timeout_reported) ending_.timeout_reported = now_;
  if (interrupts) {
    interrupt(fault);
    ending_.lost_member = true;
  }
}

/// A process can only be killed from its own machine, which need not be the coordinator's.
void Coordinator::expel(const Peer& peer) {
  effects_.kills.push_back(peer);
  const Member* neighbour = nullptr;
  for (const auto& [id, member] : members_) {
    if (id == peer.member || !member.hello.peer.is_neighbour_of(peer)) continue;
    if (now_ > member.last_heard + policy().heartbeat_timeout / 2) continue;  // Cut off with it.
    if (neighbour == nullptr || member.last_heard > neighbour->last_heard) neighbour = &member;
  }
  if (neighbour != nullptr) send(neighbour->id(), Kill{peer.member, peer.liveness_lock});
}

void Coordinator::dismiss(MemberId id, End end) {
  const auto number = static_cast<std::uint32_t>(id);
  end.reason == Reason::drained ? note(false, fmt::format("member {} has left", number))
                                : note(true, fmt::format("member {}: {}", number, end.message));
  send(id, std::move(end));
  members_.remove(id);
  links_.forget(id);
  replicate();
}

void Coordinator::tick(Time now) {
  now_ = now;
  const Time gap = now - std::exchange(last_tick_, now);
  if (!policy_ || phase_ == Phase::ended) return;
  if (takeover_) {
    effects_.probes = takeover_->missing();
    for (const auto& [id, rejoin] : takeover_->present()) send(id, FailoverPending{});
    return convene();
  }
  if (gap > 4 * policy_->heartbeat_interval()) {
    // The coordinator itself was paused, and what it did not hear meanwhile proves nothing.
    const auto postpone = [&](Time& time) { time = std::min(now, time + gap); };
    for (auto& [id, member] : members_) {
      postpone(member.last_heard);
      if (member.offered_at) postpone(*member.offered_at);
      if (member.dump_requested_at) postpone(*member.dump_requested_at);
      member.extended_deadline += gap;
    }
    postpone(phase_began_);
    if (ending_.deciding_since) postpone(*ending_.deciding_since);
    if (ending_.timeout_reported) postpone(*ending_.timeout_reported);
  }
  replicate();
  watch_silence();
  watch_members();
  watch_phase();
  watch_grace_period();
  seek_hang_of_all();
  if (phase_ == Phase::running) replace_stragglers();
}

void Coordinator::watch_members() {
  const Policy& limits = policy();
  if (phase_ == Phase::ended) return;
  if (phase_ == Phase::collecting && now_ >= lenient_until_) seek_hung_members();

  std::vector<Fault> overdue;
  std::vector<MemberId> hung;
  extended_deadline_ = {};
  for (const auto& [id, member] : members_) {
    if (member.participant)
      extended_deadline_ = std::max(extended_deadline_, member.extended_deadline);
    if (now_ < lenient_until_) continue;  // All the deadlines below would fall on the silent.
    if (ignores_dump_request(member)) {
      hung.push_back(id);
    } else if (member.offered_at && now_ > *member.offered_at + limits.join_timeout) {
      overdue.push_back({Cause::timeout, 0, id, -1, "it has not reached the job's steps"});
    } else if (phase_ == Phase::saving && member.participant && !member.saved &&
               now_ > std::max(phase_began_, member.wrote_at) + limits.op_timeout) {
      overdue.push_back({Cause::timeout, 0, id, -1, "it has not finished saving"});
    }
  }
  for (const MemberId id : hung) evict_hung(*members_.find(id));
  for (Fault& fault : overdue) exclude(fault.member, fault.cause, std::move(fault.evidence));
  if (!overdue.empty() || !hung.empty()) advance();
}

void Coordinator::watch_phase() {
  if (phase_ == Phase::gathering && now_ >= phase_began_ + policy().join_timeout) {
    for (Rank rank = 0; rank < policy().world_size; ++rank) {
      if (members_.find(initial_member_id(rank)) == nullptr) absent_initial_members_.insert(rank);
    }
    advance();
  } else if (phase_ == Phase::collecting && ending_.reconsider && now_ >= *ending_.reconsider) {
    advance();
  } else if (phase_ == Phase::running && growth_due_ && now_ >= *growth_due_ && !ending_.yielding) {
    may_grow_ = true;
    advance();
  } else if (phase_ == Phase::running && urgent_since_ &&
             now_ > *urgent_since_ + policy().grace_period / 2) {
    interrupt({Cause::membership, 0, MemberId::none, -1,
               "no step boundary came within half the grace period"});
    advance();
  }
}

}  // namespace regroup::protocol
