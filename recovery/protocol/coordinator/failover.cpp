#include "recovery/protocol/coordinator/failover.hpp"

#include <algorithm>

#include "recovery/protocol/coordinator/membership.hpp"
#include "recovery/protocol/planner/host_loss_risk.hpp"
#include "src/base/units.hpp"

namespace regroup::protocol {
namespace {

// The predecessor may have given out one more generation number, and some more member ids, than any
// surviving member knows of.
constexpr Generation skipped_generations = 1;
constexpr std::uint32_t skipped_ids = 1000;

}  // namespace

Failover::Failover(Effects& out, Candidacy candidacy, Time now)
    : out_(out),
      known_{std::move(candidacy), {}, {}, now},
      began_(now),
      deadline_(now + policy().heartbeat_timeout) {
  if (const std::optional<EpochRecord>& epoch = known_.epoch) {
    listed_.insert(epoch->ranks.begin(), epoch->ranks.end());
    listed_.insert(epoch->donors.begin(), epoch->donors.end());
  }
  list_missing();
}

void Failover::list_missing() {
  const View& view = known_.last.view;
  known_.missing.clear();
  for (const Peer& peer : succession(view)) {
    if (!known_.present.contains(peer.member) && !dead_.contains(peer.member)) {
      known_.missing[peer.member] = peer.endpoint;
    }
  }
  std::erase_if(ahead_, [&](MemberId id) { return known_.present.at(id).view <= view.stamp(); });
}

bool Failover::rejoin(Rejoin rejoin, Time now) {
  const MemberId id = rejoin.hello.peer.member;
  for (const MemberId dead : rejoin.dead_peers) {
    if (known_.missing.contains(dead)) lose(dead);
  }
  if (refusing_.contains(id) || (known_.missing.contains(id) && now >= deadline_)) {
    // A member that seemed gone has reconnected, so an outage has just ended and the others are
    // about to reconnect too. A probe from before that may still come back refused.
    trusts_refusals_ = false;
    refusing_.clear();
    deadline_ = now + policy().heartbeat_timeout;
  }
  if (rejoin.admitted && !listed_.empty() && !listed_.contains(id)) {
    lose(id);
    return false;
  }
  if (rejoin.view > known_.last.view.stamp()) ahead_.insert(id);
  known_.missing.erase(id);
  dead_.erase(id);
  known_.present[id] = std::move(rejoin);
  return true;
}

bool Failover::receive(MemberId from, MemberMessage message) {
  if (const auto* death = std::get_if<PeerDied>(&message)) {
    lose(death->member);
    return true;
  }
  auto* reply = std::get_if<LastDecision>(&message);
  if (reply == nullptr || !known_.present.contains(from)) return false;
  asked_.reset();
  if (reply->view.stamp() > known_.last.view.stamp()) {
    known_.last = std::move(reply->decision);
    known_.last.view = std::move(reply->view);
    list_missing();
  }
  return true;
}

void Failover::lose(MemberId member) {
  known_.present.erase(member);
  known_.missing.erase(member);
  ahead_.erase(member);
  dead_.insert(member);
  if (asked_ == member) asked_.reset();
}

void Failover::note_refusal(MemberId member) {
  if (trusts_refusals_ && known_.missing.contains(member)) refusing_.insert(member);
}

void Failover::tick(Time now) {
  known_.last_tick = now;
  out_.probes = known_.missing;
  for (const auto& [id, rejoin] : known_.present) out_.send(id, FailoverPending{});
}

std::optional<Handover> Failover::advance(Time now) {
  if (!asked_ && !ahead_.empty()) out_.send(asked_.emplace(*ahead_.begin()), GetLastDecision{});
  verdict_ = verdict(now);
  if (has_failed()) {
    out_.record_end({End::Reason::failed, "no rank of the latest generation has answered"});
  }
  if (verdict_ != Verdict::won) return std::nullopt;
  out_.info("a member has taken over as coordinator in {}, in generation {}",
            format_duration(now - began_), known_.last.view.generation);
  complete_handover();
  return std::move(known_);
}

Failover::Verdict Failover::verdict(Time now) const {
  if (!ahead_.empty()) return Verdict::open;
  const std::optional<EpochRecord>& epoch = known_.epoch;
  if (!epoch) return known_.missing.empty() && has_valid_lease() ? Verdict::won : Verdict::open;

  // The epoch record may name a later generation than any member here has accepted. If one of that
  // generation's ranks is here, it has never voted in it, so the generation has committed no step.
  const bool is_latest =
      epoch->generation <= known_.last.view.generation ||
      std::ranges::any_of(epoch->ranks, [&](MemberId id) { return known_.present.contains(id); });
  const bool awaits_nobody = std::ranges::all_of(
      known_.missing, [&](const auto& entry) { return refusing_.contains(entry.first); });
  if (now < deadline_ && !(awaits_nobody && is_latest)) return Verdict::open;
  if (now < stops_waiting_at()) return now < deadline_ ? Verdict::open : Verdict::short_handed;
  return is_latest ? Verdict::won : Verdict::failed;
}

/// When the successor may go on without the missing members. A side of a partition that lacks some
/// state waits longer than a side that is only small, so that a side with a whole copy goes first.
Time Failover::stops_waiting_at() const {
  if (known_.missing.empty()) return {};
  View view = known_.last.view;
  std::map<ModelCoords, Declaration> declarations;
  std::ptrdiff_t participants = 0;
  for (const auto& [id, rejoin] : known_.present) {
    const Declaration& declaration = rejoin.declaration;
    if (rejoin.admitted) ++participants;
    if (declaration.shape && rejoin.admitted) view.shape = *declaration.shape;
    if (declaration.complete) declarations.try_emplace(declaration.coords(), declaration);
  }
  const auto is_present = [&](MemberId id) { return known_.present.contains(id); };
  const auto is_alive = [&](MemberId id) { return is_present(id) || known_.missing.contains(id); };
  const Time limit = began_ + known_.time_left;
  if (needs_absent_members(view, all_states(declarations), policy().replicas, is_alive,
                           is_present)) {
    return limit + policy().election_time();
  }
  return std::ssize(known_.missing) > participants ? limit : Time{};
}

/// Whether the adopted view is certain not to have been superseded: either a present participant
/// holds a valid lease, or all participants are present.
bool Failover::has_valid_lease() const {
  const View& view = known_.last.view;
  bool all_present = true;
  for (int index = 0; index < view.participants(); ++index) {
    const Peer& peer = view.peer(index);
    const auto found = known_.present.find(peer.member);
    if (found != known_.present.end() && found->second.has_valid_lease) return true;
    all_present = all_present && (found != known_.present.end() || peer.endpoint.empty());
  }
  return all_present;
}

/// Works out the term, the numbers and the replicated state with which the successor goes on.
void Failover::complete_handover() {
  const View& view = known_.last.view;
  const EpochRecord epoch = known_.epoch.value_or(EpochRecord{});
  CoordinatorState& state = known_.state;
  known_.term = epoch.term;
  known_.next_generation = std::max(view.generation, epoch.generation) + 1 + skipped_generations;
  for (const auto& [id, rejoin] : known_.present) {
    if (!known_.epoch) known_.term = std::max({known_.term, rejoin.term + 1, view.term + 1});
    if (rejoin.coordinator_state.revision > state.revision) state = rejoin.coordinator_state;
    state.launch = std::max(state.launch, rejoin.coordinator_state.launch);
  }
  state.uses_lease_store = known_.epoch.has_value();
  for (int index = 0; index < view.participants(); ++index) {
    state.last_id = std::max(state.last_id, number_of(view.peer(index).member));
  }
  known_.last_id = state.last_id + skipped_ids;
}

}  // namespace regroup::protocol
