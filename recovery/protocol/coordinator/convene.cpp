// How a successor learns again all that its predecessor knew.

#include <fmt/core.h>

#include <algorithm>
#include <unordered_set>

#include "recovery/protocol/coordinator/coordinator.hpp"
#include "src/base/units.hpp"

namespace regroup::protocol {
namespace {

using Reason = Terminated::Reason;

/// The predecessor may have given out one more generation, and a few more ids, than anyone here
/// has heard of.
constexpr Generation skipped_generations = 1;
constexpr std::uint32_t skipped_ids = 1000;

End eviction() { return {Reason::evicted, "this member was evicted: the job went on without it"}; }

}  // namespace

Coordinator::Coordinator(const Policy& policy, Decision last, std::optional<EpochRecord> epoch,
                         Time now, Duration patience)
    : epoch_record_(std::move(epoch)),
      takeover_(std::in_place, policy, std::move(last), epoch_record_, now, patience),
      phase_(Phase::convening),
      phase_began_(now),
      now_(now),
      last_tick_(now),
      policy_(policy) {}

Coordinator::Admission Coordinator::rejoin(Rejoin rejoin, Time now) {
  now_ = now;
  const MemberId id = rejoin.hello.peer.member;
  if (phase_ == Phase::ended && takeover_) return NotLeader{};
  if (takeover_) {
    if (!takeover_->arrive(std::move(rejoin), now)) return eviction();
    convene();
    return id;
  }
  const Member* known = members_.find(id);
  if (known != nullptr && outcome_) return known->participant ? *outcome_ : End::of_spare();
  // Its place in a view did not outlast its line.
  const bool has_rank = view_.index_of(id).value_or(view_.world()) < view_.world();
  if (known != nullptr || has_rank || phase_ == Phase::gathering) return eviction();
  if (auto end = readmit_spare(rejoin)) return std::move(*end);
  welcome(id);
  send(id, peer_list());
  advance();
  return id;
}

std::optional<End> Coordinator::readmit_spare(const Rejoin& rejoin) {
  if (rejoin.finished) return End{Reason::finished, "this member has finished"};
  if (rejoin.admitted) return eviction();
  if (phase_ >= Phase::saving) return End::of_spare();
  Member& member = members_.restore(rejoin, now_);
  spares_due_ = std::max(spares_due_ - 1, 0);
  if (rejoin.offered) member.offered_at = now_;
  may_grow_ = true;
  return std::nullopt;
}

void Coordinator::convene() {
  Takeover& takeover = takeover_.value();
  if (const auto ahead = takeover.next_to_ask()) send(*ahead, GetLastDecision{});
  const Takeover::Verdict verdict = takeover.verdict(now_);
  stands_aside_ = verdict == Takeover::Verdict::short_handed;
  switch (verdict) {
    case Takeover::Verdict::open:
    case Takeover::Verdict::short_handed: return;
    case Takeover::Verdict::outrun:
      return finish({Reason::failed, "no rank of the latest generation has answered"});
    case Takeover::Verdict::won:
      become_leader(takeover);
      takeover_.reset();
      return advance();
  }
}

void Coordinator::become_leader(const Takeover& takeover) {
  const Decision& last = takeover.last();
  view_ = last.view;
  next_generation_ = std::max(view_.generation, epoch_record_ ? epoch_record_->generation : 0) + 1 +
                     skipped_generations;
  for (const auto& [id, rejoin] : takeover.present()) {
    if (!epoch_record_) term_ = std::max({term_, rejoin.term + 1, view_.term + 1});
    if (rejoin.coordinator_state.revision > replicated_.revision)
      replicated_ = rejoin.coordinator_state;
    replicated_.launch = std::max(replicated_.launch, rejoin.coordinator_state.launch);
  }
  replicated_.uses_lease_store = epoch_record_.has_value();
  note(false, fmt::format("a member has taken over as coordinator in {}, in generation {}",
                          format_duration(now_ - phase_began_), view_.generation));
  const bool saves = last.action == Decision::Action::emergency_checkpoint;
  enter(saves ? Phase::saving : Phase::running);
  if (saves) incident_ = {now_, true, to_string(last.fault)};
  spares_due_ = replicated_.spares;
  spares_due_by_ = now_ + policy().heartbeat_timeout;
  seat_members(takeover);

  for (int index = 0; index < view_.participants(); ++index) {
    const Peer& peer = view_.peer(index);
    replicated_.last_id = std::max(replicated_.last_id, static_cast<std::uint32_t>(peer.member));
    if (members_.find(peer.member) != nullptr) continue;
    const Rank rank = index < view_.world() ? index : -1;
    has_sleepers_ = true;  // It may have saved its part of the state for want of a coordinator.
    if (takeover.missing().contains(peer.member)) {
      unfenced_[peer.member] = {now_, rank >= 0};
      interrupt({Cause::frozen, 0, peer.member, rank, "it has not answered the new coordinator"});
      expel(peer);
    } else if (!last.stranded || !peer.endpoint.empty()) {
      interrupt({Cause::died, 0, peer.member, rank, "its process ended"});
    }
  }
  members_.skip_ids(replicated_.last_id + skipped_ids);
  may_grow_ = true;
}

/// Brings everyone to the adopted view. Whoever missed its decision gets it now, so that all have
/// followed the commit rule alike, but without the transfers: the repair starts again.
void Coordinator::seat_members(const Takeover& takeover) {
  const Decision& last = takeover.last();
  std::unordered_set<MemberId> in_view;
  for (int i = 0; i < view_.participants(); ++i) {
    if (!view_.peer(i).endpoint.empty()) in_view.insert(view_.peer(i).member);
  }
  Decision missed = last;
  missed.view = {};
  missed.cut_short =
      last.action == Decision::Action::resume || last.action == Decision::Action::close;

  bool any_behind = false;
  for (const auto& [id, rejoin] : takeover.present()) {
    if (!in_view.contains(id)) {
      if (auto end = readmit_spare(rejoin)) send(id, std::move(*end));
      continue;
    }
    members_.restore(rejoin, now_);
    members_.compare(rejoin.declaration, true);
    if (rejoin.view == view_.stamp()) continue;
    any_behind = true;
    Decision own = missed;
    if (rejoin.view != own.delta.base) own.delta = delta_between(nullptr, view_);
    send(id, std::move(own));
  }
  members_.adopt(view_);
  for (const auto& [id, member] : members_) {
    record_arrival(member);
    welcome(id);
  }
  for (const MemberId id : members_.spares()) send(id, peer_list());
  if (any_behind && missed.cut_short) {
    interrupt(lost_in_recovery(view_.generation));
  }
}

}  // namespace regroup::protocol
