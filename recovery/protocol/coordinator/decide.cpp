// How the coordinator goes from one generation to the next.

#include <fmt/core.h>

#include <algorithm>

#include "recovery/protocol/coordinator/coordinator.hpp"
#include "src/base/units.hpp"

namespace regroup::protocol {
namespace {

using Reason = Terminated::Reason;

/// How often the job goes back for the same step before it gives up.
constexpr int most_tries = 3;
/// It counts that for the furthest steps, so that a roll-back does not make it forget them.
constexpr std::size_t most_steps_remembered = 64;

bool rolls_back(const Decision& decision) {
  return decision.reload && !decision.reload->may_start_afresh;
}

/// One that is loading a checkpoint is no witness to that.
bool is_before_first_step(std::span<const Survivor> survivors) {
  const auto is_witness = [](const Survivor& survivor) {
    return survivor.report != nullptr && survivor.report->progress && !survivor.report->reloading;
  };
  return agreed_position(survivors).step == 0 && std::ranges::any_of(survivors, is_witness);
}

/// As trace::Decided has them.
const char* strategy_of(const Decision& decision, const View& last) {
  const View& next = decision.view;
  if (decision.action == Decision::Action::emergency_checkpoint) return "last gasp";
  if (decision.action == Decision::Action::close) return "close";
  if (rolls_back(decision)) return "roll back";
  if (next.world() != last.world()) return next.world() < last.world() ? "shrink" : "grow";
  for (Rank rank = 0; rank < next.world(); ++rank) {
    if (next.peer(rank).member != last.peer(rank).member) return "replace";
  }
  return decision.fault.cause == Cause::membership ? "regroup" : "repair";
}

}  // namespace

/// Does whatever has become possible.
void Coordinator::advance() {
  if (!policy_ || takeover_) return;
  if (phase_ < Phase::saving) tend_spares();
  if (phase_ == Phase::gathering) found();
  if (phase_ < Phase::saving && members_.all_finished()) {
    const auto began_as_zero = [](const auto& entry) {
      return entry.second.participant && entry.second.initial_rank == 0;
    };
    finish({.reason = Reason::finished,
            .message = "the job has finished",
            .save = ending_.lost_member,
            .lacks_rank_zero = std::none_of(members_.begin(), members_.end(), began_as_zero)});
  }
  if (phase_ == Phase::running) seek_boundary();
  if (phase_ == Phase::collecting && members_.all_reported()) decide();
  if (phase_ == Phase::saving && members_.all_saved()) {
    finish({Reason::stopped, incident_ ? incident_->summary : ""});
  }
}

void Coordinator::enter(Phase phase) {
  phase_ = phase;
  phase_began_ = now_;
  ending_.deciding_since.reset();
  if (phase == Phase::collecting && !incident_) incident_ = {now_};
}

/// Generation 0 always has the size that was asked for. If a founder is missing, its rank is vacant
/// and the first thing that happens is a recovery.
void Coordinator::found() {
  const int world = policy().world_size;
  if (std::ssize(members_) + std::ssize(absent_initial_members_) < world) return;
  View view{.term = term_};
  for (Rank rank = 0; rank < world; ++rank) {
    const Member* initial_member = members_.find(initial_member_id(rank));
    if (initial_member == nullptr && !absent_initial_members_.contains(rank)) return;
    view.ranks.push_back({initial_member != nullptr ? initial_member->hello.peer : Peer{}, {rank}});
  }
  if (seeks_lease_store_ && policy().can_save()) {
    if (!std::exchange(ending_.proposed, now_)) effects_.proposal = EpochRecord{};
    return;
  }
  for (const auto& [id, member] : members_) view.run = std::max(view.run, member.hello.last_run);
  ++view.run;
  view_ = std::move(view);
  members_.adopt(view_);
  enter(Phase::running);
  // The Stop goes first, so that no founder starts an operation with a vacant rank.
  for (const Rank rank : absent_initial_members_) {
    interrupt({Cause::died, 0, MemberId::none, rank, "it was gone before the job had formed"});
  }
  send(MemberId::none,
       Decision{.action = Decision::Action::start, .delta = delta_between(nullptr, view_)});
  for (const auto& [id, member] : members_) {
    member.participant ? effects_.initial_members.push_back(id) : send(id, peer_list());
  }
}

/// Asks for the next step boundary, if there is something to do there.
void Coordinator::seek_boundary() {
  const bool urgent = replicated_.stopping || members_.leaver() != nullptr;
  if (urgent && !urgent_since_) urgent_since_ = now_;
  if (ending_.yielding) return;
  if (!urgent && !replicated_.paused && !checkpoint_wanted_ && !wants_growth()) return;
  ending_.yielding = true;
  for (const auto& [id, member] : members_) {
    if (member.rank >= 0) send(id, Yield{});
  }
}

/// Invites the newcomers that could grow the job, and says whether it is time to take them in.
bool Coordinator::wants_growth() {
  if (!std::exchange(may_grow_, false)) return false;
  const std::optional<Time> due = std::exchange(growth_due_, std::nullopt);
  if (!replicated_.has_stepped || !policy().strategies.elastic || members_.spares().empty())
    return false;
  const std::vector<Survivor> survivors = members_.survivors();
  const bool is_possible = can_grow(situation(survivors));
  send_offers(invite_to_grow(situation(survivors), Position{1, 0}));
  if (!is_possible) return false;
  const auto wait = members_.wait_for_whole_hosts(policy().heartbeat_timeout);
  if (!wait || (due && now_ >= *due)) return true;
  growth_due_ = due.value_or(now_ + *wait);
  return false;
}

/// Ends the generation. A lost member outranks what the survivors noticed of it.
void Coordinator::interrupt(Fault fault) {
  if (phase_ != Phase::running && phase_ != Phase::collecting) return;
  fault.generation = view_.generation;
  const bool first = !ending_.fault;
  if (fault.cause == Cause::timeout && !ending_.timeout_reported) ending_.timeout_reported = now_;
  if (!first && !is_loss(fault.cause)) return;
  ending_.deciding_since.reset();
  if (fault.cause != Cause::membership) record(fault);
  if (first || !ending_.lost_member || ending_.fault->member == MemberId::none)
    ending_.fault = fault;
  ending_.lost_member = ending_.lost_member || is_loss(fault.cause);
  if (!first) return;

  enter(Phase::collecting);
  if (fault.cause != Cause::membership) incident_.value().faulty = true;
  for (const auto& [id, member] : members_) {
    if (member.participant && !member.report) send(id, Stop{fault});
  }
}

/// Every participant has reported.
void Coordinator::decide() {
  ending_.reconsider.reset();
  const bool has_work =
      ending_.fault || replicated_.stopping || checkpoint_wanted_ || members_.leaver() != nullptr;
  if (replicated_.paused && !has_work) {
    if (incident_) note(false, fmt::format("paused after step {}", members_.position().step));
    incident_.reset();
    return;
  }
  if (!incident_) enter(Phase::collecting);
  if (!ending_.deciding_since) ending_.deciding_since = now_;
  if (!settle_links() || !explain_timeout() || !wait_until_fenced()) return;

  if (!settle_failures(members_.survivors())) return advance();
  const std::vector<Survivor> survivors = members_.survivors();
  // A first step that only the dead have committed is discarded like any other.
  if (replicated_.has_stepped && is_before_first_step(survivors)) {
    replicated_.has_stepped = false;
    replicate();
  }
  for (const Survivor& survivor : survivors) {
    const int limit = survivor.report != nullptr ? survivor.report->world_limit : 0;
    if (limit != 0) world_limit_ = limit;
  }
  auto outcome = choose(survivors);
  if (auto* ready = std::get_if<Plan>(&outcome)) {
    if (!wait_for_spares(ready->decision)) return;
    if (is_epoch_committed(ready->decision)) carry_out(std::move(*ready));
  } else if (auto* invitations = std::get_if<Invitations>(&outcome)) {
    if (!std::exchange(ending_.waiting, true) && invitations->offers.empty()) {
      note(false, fmt::format("waiting up to {} for a replacement",
                              format_duration(policy().join_timeout)));
    }
    if (const Time limit = ending_.deciding_since.value_or(now_) + policy().join_timeout;
        now_ < limit) {
      ending_.reconsider = limit;
    }
    send_offers(*invitations);
  } else {
    finish(std::get<End>(std::move(outcome)));
  }
}

/// False while members are still testing their links.
bool Coordinator::settle_links() {
  for (auto& [id, survey] : links_.surveys()) send(id, std::move(survey));
  if (!links_.settled()) return false;
  for (const MemberId id : links_.conclude()) {
    exclude(id, Cause::link, "other members cannot reach it");
  }
  return true;
}

/// False while an excluded member could still vouch for the old view to a successor, or go on in
/// it.
bool Coordinator::wait_until_fenced() {
  // A rank that has reported casts no more votes, and so halts its whole generation.
  const bool is_halted = std::any_of(members_.begin(), members_.end(),
                                     [](const auto& entry) { return entry.second.rank >= 0; });
  Time until{};
  bool may_run = false;
  for (const auto& [id, unfenced] : unfenced_) {
    until = std::max(until, unfenced.lease_expiry);
    may_run = may_run || (unfenced.had_rank && !is_halted);
  }
  if (may_run) until += policy().heartbeat_timeout;  // A neighbour may yet kill it.
  if (now_ < until) {
    ending_.reconsider = until;
    return false;
  }
  if (may_run) finish({Reason::stopped, "no rank can be reached, and they may be training on"});
  return !may_run;
}

/// False while a successor would shrink the job for want of spares that are still looking for it.
bool Coordinator::wait_for_spares(const Decision& decision) {
  const bool shrinks =
      decision.action == Decision::Action::resume && decision.view.world() < view_.world();
  if (!shrinks || spares_due_ == 0 || now_ >= spares_due_by_ || urgent_since_) return true;
  ending_.reconsider = spares_due_by_;
  return false;
}

std::variant<Invitations, Plan, End> Coordinator::choose(
    std::span<const Survivor> survivors) const {
  Situation now = situation(survivors);
  now.stop = why_stop(agreed_position(survivors));
  return plan(now);
}

std::string Coordinator::why_stop(Position position) const {
  const auto stays = [](const auto& entry) {
    return entry.second.rank >= 0 && !entry.second.leaving;
  };
  const bool all_leave = members_.leaver() != nullptr &&
                         std::none_of(members_.begin(), members_.end(), stays) &&
                         (view_.world() > 1 || members_.spares().empty());
  if (!stop_request_.empty()) return stop_request_;
  if (const Member* leaver = members_.leaver(); all_leave && leaver->failure) {
    return fmt::format("{} has failed: {}", leaver->name(), leaver->failure->text);
  }
  if (replicated_.stopping || all_leave) return "the job was asked to stop";
  if (ending_.proposed && now_ >= *ending_.proposed + policy().join_timeout) {
    return fmt::format("the arbiter has not answered for {}",
                       format_duration(now_ - *ending_.proposed));
  }
  const auto tries = tries_.find(position);
  if (ending_.fault && tries != tries_.end() && tries->second >= most_tries) {
    return fmt::format("step {} has failed {} times, last because {}", position.step + 1,
                       tries->second + 1, to_string(*ending_.fault));
  }
  return {};
}

/// The plan is made again when the arbiter answers, as members may have died meanwhile. A last gasp
/// and a close commit no step, and need no leave.
bool Coordinator::is_epoch_committed(const Decision& decision) {
  if (!epoch_record_ || decision.action != Decision::Action::resume) return true;
  EpochRecord wanted = EpochRecord::of(decision.view);
  wanted.term = term_;
  if (!ending_.proposed) {
    if (wanted == *epoch_record_) return true;
    ending_.proposed = now_;
    effects_.proposal = std::move(wanted);
  }
  ending_.reconsider = *ending_.proposed + policy().join_timeout;
  return false;
}

void Coordinator::carry_out(Plan plan) {
  Decision& decision = plan.decision;
  if (decision.reload && rolls_back(decision)) {
    plan.summary += " and rolled back, as " + decision.reload->why;
  }
  // Losses cannot repeat for ever, as members run out, but losing the same steps again and again is
  // no progress. A program that recovers by itself has no steps by which to tell a fault that
  // returns from a new one.
  const std::optional<Fault>& fault = ending_.fault;
  const bool same_members = fault && fault->cause != Cause::membership && !ending_.lost_member;
  const bool is_raw = std::all_of(members_.begin(), members_.end(), [](const auto& entry) {
    const std::optional<Report>& report = entry.second.report;
    return !entry.second.participant || (report && report->activity == Activity::raw);
  });
  // A network that flaps can end many generations in a second, and is waited out like an outage.
  const bool is_flap = ending_.lost_link && now_ < link_tried_at_ + policy().least_patience();
  if (ending_.lost_link && !is_flap) link_tried_at_ = now_;
  if ((rolls_back(decision) || (same_members && !is_flap)) && !is_raw) ++tries_[decision.position];
  if (tries_.size() > most_steps_remembered) {
    tries_.erase(std::next(tries_.begin(), tries_.begin()->first == decision.position ? 1 : 0));
  }

  effects_.events.emplace_back(trace::Decided{decision.view.generation, decision.position.step,
                                              decision.view.world(), strategy_of(decision, view_),
                                              plan.summary});
  Incident& incident = incident_.value();
  const bool saves = decision.action == Decision::Action::emergency_checkpoint;
  incident.summary = saves || incident.summary.empty()
                         ? plan.summary
                         : incident.summary + ", then " + plan.summary;
  decision.checkpoint = std::exchange(checkpoint_wanted_, false);
  decision.hold = replicated_.paused;
  decision.undoes_opening = ending_.undoes_opening;
  enter(saves ? Phase::saving : Phase::running);
  ending_ = {};
  if (!saves) unfenced_.clear();
  if (!replicated_.stopping) urgent_since_.reset();
  may_grow_ = true;
  growth_due_.reset();
  announce(std::move(decision));
  if (!saves) seek_boundary();
}

/// Participants get the change and their own transfers. Newcomers get the whole view.
void Coordinator::announce(Decision decision) {
  View next = std::exchange(decision.view, {});
  next.term = term_;
  std::vector<MemberId> newcomers;
  for (View::Slot& slot : next.ranks) {
    const Member* member = members_.find(slot.peer.member);
    if (member == nullptr || member->participant) continue;
    slot.peer.since = next.generation;
    newcomers.push_back(slot.peer.member);
  }
  std::sort(newcomers.begin(), newcomers.end());
  decision.delta = delta_between(&view_, next);
  const ViewDelta whole = newcomers.empty() ? ViewDelta{} : delta_between(nullptr, next);
  if (!view_before_repair_) view_before_repair_ = std::move(view_);
  view_ = std::move(next);
  next_generation_ = view_.generation + 1;
  members_.adopt(view_);
  stragglers_.adopt(view_);
  replicate();  // Or a successor would wait for a spare that has a rank by now.

  std::vector<std::vector<Transfer>> shares(view_.participants());
  for (const Transfer& transfer : std::exchange(decision.transfers, {})) {
    shares[transfer.from].push_back(transfer);
    shares[transfer.to].push_back(transfer);
  }
  for (int index = 0; index < view_.participants(); ++index) {
    const Member* member = members_.find(view_.peer(index).member);
    if (member == nullptr || member->has_finished()) continue;
    // A fault may have met one member in a start-up collective that another has completed.
    if (!replicated_.has_stepped) send_start_up_log(member->id());
    Decision own = decision;
    own.transfers = std::move(shares[index]);
    if (std::binary_search(newcomers.begin(), newcomers.end(), member->id())) own.delta = whole;
    send(member->id(), std::move(own));
  }
  // These too must know who is next in line, should this coordinator die.
  for (const auto& [id, member] : members_) {
    if (member.has_finished()) send(id, decision);
  }
  if (members_.spares().empty()) return;
  const PeerList peers = peer_list();
  for (const MemberId id : members_.spares()) send(id, peers);
}

void Coordinator::finish(End end) {
  if (phase_ == Phase::ended) return;
  if (end.reason == Reason::state_lost && furthest_step_ > 0) {
    end.message +=
        fmt::format("; the steps after the last checkpoint, up to {}, are lost", furthest_step_);
    end.save = has_sleepers_;
  }
  if (end.reason == Reason::mismatch || end.reason == Reason::failed)
    end.save = replicated_.has_stepped;
  for (const auto& [id, member] : members_) {
    send(id, member.participant || member.rank >= 0 ? end : End::of_spare());
  }
  if (end.reason != Reason::finished) {
    note(end.reason != Reason::stopped, "the job ends: " + end.message);
  }
  effects_.events.emplace_back(trace::Ended::of(end.reason, end.message));
  outcome_ = std::move(end);
  phase_ = Phase::ended;
}

Situation Coordinator::situation(std::span<const Survivor> survivors) const {
  const Member* leaver = members_.leaver();
  Fault boundary{Cause::membership, view_.generation, MemberId::none, -1, "the job regroups"};
  if (leaver != nullptr) {
    boundary = {Cause::membership, view_.generation, leaver->id(), leaver->rank, "it is leaving"};
  }
  // If all ranks have died before they set the mesh, it is known only from newcomers.
  std::optional<MeshShape> shape = members_.shape();
  for (const Survivor& survivor : survivors) {
    if (!shape && survivor.report != nullptr) shape = survivor.report->declaration.shape;
  }
  return {.policy = policy(),
          .view = view_,
          .generation = next_generation_,
          .shape = shape,
          .survivors = survivors,
          .fault = ending_.fault.value_or(boundary),
          .has_stepped = replicated_.has_stepped,
          // One that is leaving cannot wait for a stranger.
          .expects_newcomers = expects_newcomers_ && leaver == nullptr &&
                               now_ < ending_.deciding_since.value_or(now_) + policy().join_timeout,
          .world_limit = world_limit_};
}

}  // namespace regroup::protocol
