#include "recovery/protocol/coordinator/view_chooser.hpp"

#include <vector>

#include "src/base/units.hpp"

namespace regroup::protocol {

Situation ViewChooser::situation(std::span<const Survivor> survivors) const {
  // If all ranks have died before they declared the mesh, only newcomers know it.
  std::optional<MeshShape> shape = members_.shape();
  for (const Survivor& survivor : survivors) {
    if (!shape && survivor.report != nullptr) shape = survivor.report->declaration.shape;
  }
  return {.policy = policy_,
          .view = members_.view(),
          .generation = next_generation_,
          .shape = shape,
          .survivors = survivors,
          .has_stepped = state_.has_stepped,
          .world_limit = world_limit_,
          .has_launchers = members_.has_had_launchers()};
}

void ViewChooser::send_offers(const Invitations& invitations, Time now) {
  for (const auto& [id, offer] : invitations.offers) {
    Member& member = members_.at(id);
    if (offer.rank == Offer::same_rank) {
      members_.withdraw_report(member);
    } else {
      member.model_coords = offer.model_coords();
      member.initial_rank = offer.rank;
      member.offered_at = now;
      send_start_up_log(id);
    }
    out_.send(id, offer);
  }
}

/// The spare keeps its model coordinates. It skips even if no rank is left alive, because other
/// newcomers may have skipped the start-up already.
void ViewChooser::skip_ahead(MemberId id, Time now) {
  Member& spare = members_.at(id);
  spare.report.reset();
  spare.offered_at = now;
  send_start_up_log(id);
  out_.send(id, Offer{members_.view().generation, members_.shape(), 0, Offer::same_rank,
                      after_first_step});
}

void ViewChooser::send_start_up_log(MemberId id) {
  if (!start_up_log_.entries.empty()) out_.send(id, start_up_log_);
}

bool ViewChooser::wants_growth(Time now) {
  if (!std::exchange(may_grow_, false)) return false;
  const std::optional<Time> due = std::exchange(growth_due_, std::nullopt);
  if (!state_.has_stepped || members_.spares().empty()) return false;
  const std::vector<Survivor> survivors = members_.survivors();
  // A program that resizes by a restart has no use for a spare that has built a larger model.
  const bool is_elastic = policy_.strategies.elastic && members_.most_restart_size() == 0;
  const bool is_possible = is_elastic && can_grow(situation(survivors));
  if (is_elastic) send_offers(invite_to_grow(situation(survivors), after_first_step), now);
  if (policy_.warm_spares) warm_up_spares(now);
  if (!is_possible) return false;
  const auto wait = members_.wait_for_whole_hosts(policy_.heartbeat_timeout);
  if (!wait || (due && now >= *due)) return true;
  growth_due_ = due.value_or(now + *wait);
  return false;
}

void ViewChooser::warm_up_spares(Time now) {
  const std::vector<Survivor> survivors = members_.survivors();
  const Invitations invitations = invite_to_warm_up(situation(survivors), after_first_step);
  send_offers(invitations, now);
  const auto is_idle = [](const Member& m) { return !m.participant && !m.offered_at && !m.report; };
  if (members_.any(is_idle) && !std::exchange(has_warned_of_cold_spares_, true)) {
    out_.warn("spares stay cold until there is one for each part of the model");
  }
  // They have no claim to their provisional ranks, which other members hold.
  for (const auto& [id, offer] : invitations.offers) members_.at(id).initial_rank.reset();
}

bool ViewChooser::replace_straggler(const Stragglers& stragglers, Time now) {
  const Strategies& allowed = policy_.strategies;
  if (!policy_.replace_stragglers || !(allowed.recover || allowed.elastic)) return false;
  const View& view = members_.view();
  for (const auto& [id, lateness] : stragglers.named()) {
    Member* late = members_.find(id);
    if (late == nullptr || late->leaving || late->has_finished() || !late->model_coords) continue;
    // The best spare has built the straggler's part of the model. The next best is building it.
    const Member* best = nullptr;
    for (const MemberId spare_id : members_.spares()) {
      const Member& spare = members_.at(spare_id);
      const bool is_idle = !spare.model_coords && !spare.offered_at && !spare.report;
      if (spare.leaving || (!is_idle && spare.model_coords != late->model_coords)) continue;
      if (best == nullptr || (!best->report && !is_idle)) best = &spare;
    }
    if (best == nullptr) continue;
    if (best->report) {
      out_.info("a spare takes over from {}, the straggler", late->name());
      members_.mark_leaving(*late);
      return true;
    }
    if (best->offered_at) continue;
    Offer offer{view.generation, members_.shape(), view.world(), late->rank, after_first_step};
    if (view.world() < policy_.world_size && late->initial_rank < policy_.world_size) {
      offer.world = policy_.world_size;
      offer.rank = late->initial_rank.value_or(late->rank);
    }
    send_offers({{{best->id(), offer}}}, now);
  }
  return false;
}

/// A start-up that needs every rank would end with the first that leaves. So a leaver keeps its
/// rank until the first step boundary. It has nothing to hand over yet, so if its time runs out
/// before that, its death costs no more than any other. One that has failed must still go.
bool ViewChooser::must_keep_leavers(const GenerationEnd& ending) const {
  if (state_.has_stepped || (ending.fault && ending.fault->cause == Cause::arithmetic))
    return false;
  const auto needs_full_size = [](const Member& each) {
    return each.rank >= 0 && each.report && each.report->needs_full_size;
  };
  return members_.any(needs_full_size) &&
         !members_.any([](const Member& each) { return each.leaving && each.failure; });
}

std::variant<std::monostate, Plan, End> ViewChooser::choose(std::string stop, Duration patience,
                                                            GenerationEnd& ending, Time now) {
  std::vector<Survivor> survivors = members_.survivors();
  const bool keeps_leavers = must_keep_leavers(ending);
  for (Survivor& survivor : survivors) {
    if (keeps_leavers && survivor.rank >= 0) survivor.leaving = false;
    if (survivor.peer->member == ending.dispute.aside) survivor.leaving = true;  // It stands by.
    const int limit = survivor.report != nullptr ? survivor.report->world_limit : 0;
    if (limit != 0) world_limit_ = limit;
  }
  const Member* leaver = members_.leaver();
  const Time deadline = ending.deciding_since.value_or(now) + patience;
  Situation input = situation(survivors);
  input.stop = std::move(stop);
  input.fault = ending.fault.value_or(
      leaver != nullptr ? members_.fault_of(leaver->id(), Cause::membership, "it is leaving")
                        : members_.fault_of(MemberId::none, Cause::membership, "the job regroups"));
  // A member that is leaving has no time to wait for a process that has not even joined.
  input.expects_newcomers =
      expects_newcomers_ && (leaver == nullptr || keeps_leavers) && now < deadline;

  auto outcome = plan(input);
  if (auto* ready = std::get_if<Plan>(&outcome)) return std::move(*ready);
  if (auto* end = std::get_if<End>(&outcome)) return std::move(*end);
  const Invitations& invitations = std::get<Invitations>(outcome);
  if (!std::exchange(ending.awaits_replacement, true) && invitations.offers.empty()) {
    out_.info("waiting up to {} for a replacement", format_duration(patience));
  }
  if (now < deadline) ending.retry_at = deadline;
  send_offers(invitations, now);
  return {};
}

View ViewChooser::install(Decision& decision) {
  View next = std::exchange(decision.view, {});
  next.term = term_;
  for (View::Slot& slot : next.ranks) {
    const Member* member = members_.find(slot.peer.member);
    if (member != nullptr && !member->participant) slot.peer.since = next.generation;
  }
  decision.delta = delta_between(&members_.view(), next);
  next_generation_ = next.generation + 1;
  may_grow_ = true;
  growth_due_.reset();
  return members_.adopt(std::move(next));
}

/// Each participant gets only its own transfers. A newcomer gets the whole view instead of the
/// delta, because it does not know the previous one.
void ViewChooser::announce(Decision decision) {
  const View& view = members_.view();
  std::vector<std::vector<Transfer>> shares(view.participants());
  for (const Transfer& transfer : std::exchange(decision.transfers, {})) {
    shares[transfer.from].push_back(transfer);
    shares[transfer.to].push_back(transfer);
  }
  std::optional<ViewDelta> whole;
  for (int index = 0; index < view.participants(); ++index) {
    const Peer& peer = view.peer(index);
    const Member* member = members_.find(peer.member);
    if (member == nullptr || member->has_finished()) continue;
    // A fault may have interrupted one member in a start-up collective that another has completed.
    if (!state_.has_stepped) send_start_up_log(peer.member);
    Decision own = decision;
    own.transfers = std::move(shares[index]);
    if (peer.since == view.generation) {
      if (!whole) whole = delta_between(nullptr, view);
      own.delta = *whole;
    }
    out_.send(peer.member, std::move(own));
  }
  // Finished members and spares must know the order of succession too, in case this coordinator
  // dies.
  for (const auto& [id, member] : members_) {
    if (member.has_finished()) out_.send(id, decision);
  }
  if (members_.spares().empty()) return;
  const PeerList peers = members_.peer_list();
  for (const MemberId id : members_.spares()) out_.send(id, peers);
}

}  // namespace regroup::protocol
