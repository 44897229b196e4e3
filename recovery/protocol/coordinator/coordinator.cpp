#include "recovery/protocol/coordinator/coordinator.hpp"

#include <algorithm>
#include <set>
#include <vector>

namespace regroup::protocol {
namespace {

using Reason = End::Reason;

}  // namespace

Coordinator::Coordinator(Effects& out, std::optional<EpochRecord> epoch, std::int64_t launch)
    : out_(out),
      state_{.launch = launch},
      epoch_(std::move(epoch)),
      term_(epoch_ ? epoch_->term : 0),
      chooser_(policy_, state_, term_, 1, members_, out) {}

Coordinator::Coordinator(Effects& out, const Handover& handover, Time now)
    : out_(out),
      policy_(handover.policy),
      state_(handover.state),
      epoch_(handover.epoch),
      term_(handover.term),
      now_(now),
      last_tick_(handover.last_tick),
      chooser_(policy_, state_, term_, handover.next_generation, members_, out) {
  const Decision& last = handover.last;
  for (const auto& [id, rejoin] : handover.present) store_.restore(rejoin.store);
  tracker_.enter(last.saves() ? Phase::saving : Phase::running, now_);
  if (last.saves()) status_.open_incident(now) = {now, true, to_string(last.fault)};
  if (admissions_.restore(handover, now))
    tracker_.interrupt(lost_in_recovery(view_.generation), now_);
  for (int index = 0; index < view_.participants(); ++index) {
    const Peer& peer = view_.peer(index);
    if (members_.contains(peer.member)) continue;
    const Rank rank = view_.rank_at(index);
    failures_.note_abandoned_copy();  // A member that finds no coordinator saves by itself.
    if (handover.missing.contains(peer.member)) {
      failures_.add_unfenced(peer.member, rank, now);
      tracker_.interrupt(
          {Cause::frozen, 0, peer.member, rank, "it has not answered the new coordinator"}, now_);
      failures_.request_kill(peer, now);
    } else if (!last.stranded || !peer.endpoint.empty()) {
      tracker_.interrupt({Cause::died, 0, peer.member, rank, process_ended}, now_);
    }
  }
  expect_newcomers(handover.expects_newcomers, now);
}

void Coordinator::follow_restart(const Coordinator& last) {
  for (const auto& grant : last.state_.grants) state_.grant(grant.injection, MemberId::none);
  state_.restarts = last.state_.restarts;
  const Restart restart = last.outcome().value().restart.value();
  restarts_.follow(restart);
  for (Rank rank = last.restarts_.staying(); rank < restart.world; ++rank) {
    admissions_.mark_absent(rank);
  }
  if (!last.restarts_.is_requested()) stop_rules_.inherit_retries(last.stop_rules_);
}

// Events from the driver.

Admission Coordinator::join(Hello hello, Time now) {
  now_ = now;
  const std::optional<End>& ended = outcome();
  if (ended && hello.rank) return *ended;
  if (phase() >= Phase::saving) return End{Reason::finished, "the job has ended"};
  if (auto end = restarts_.redirect(hello)) return *end;
  if (!is_known(policy_)) {
    policy_ = hello.policy;
    last_tick_ = now;
    tracker_.enter(Phase::gathering, now_);
  }
  if (const std::optional<End> refusal = admissions_.check(hello)) {
    if (refusal->reason == Reason::mismatch) tracker_.finish(*refusal);
    return ended.value_or(*refusal);
  }
  const MemberId id = admissions_.admit(std::move(hello), now);
  if (phase() != Phase::gathering) replicate();
  chooser_.reconsider_growth();
  advance();
  return id;
}

Admission Coordinator::rejoin(const Rejoin& rejoin, Time now) {
  now_ = now;
  const MemberId id = rejoin.hello.peer.member;
  const Member* known = members_.find(id);
  const std::optional<End>& ended = outcome();
  if (known != nullptr && ended) return known->participant ? *ended : End::of_spare();
  // A returning node has taken a living job for dead, and listens at its old address. The members
  // must keep their state, and look for a successor or save.
  if (phase() == Phase::gathering && rejoin.coordinator_state.launch != state_.launch) {
    return NotLeader{.for_good = true};
  }
  // Only a predecessor's spare can still come back. Any other caller has lost its connection to
  // this coordinator or has missed the failover, and both count as its death.
  if (known != nullptr || view_.has_rank(id) || phase() == Phase::gathering) {
    return End::left_behind();
  }
  if (auto end = admissions_.readmit_spare(rejoin, phase() >= Phase::saving, now)) return *end;
  admissions_.welcome(id);
  out_.send(id, members_.peer_list());
  chooser_.reconsider_growth();
  advance();
  return id;
}

Answer Coordinator::command(const Command& command, Time now) {
  now_ = now;
  if (phase() >= Phase::saving) return {false, "the job is ending"};
  switch (command.verb) {
    case Command::Verb::absent:
      if (phase() != Phase::gathering) return {false, "the job has formed"};
      if (command.rank < 0 ||
          command.rank >= (is_known(policy_) ? policy_.world_size : max_ranks)) {
        return {false, fmt::format("the job has no rank {}", command.rank)};
      }
      admissions_.mark_absent(command.rank);
      lose(initial_member_id(command.rank), process_ended, now);
      return {true, "the job will not wait for that rank"};
    case Command::Verb::restart:
      if (state_.stopping || state_.restarts >= command.rank) return {false, "no restart is left"};
      ++state_.restarts;
      return {true};
    case Command::Verb::abandon:
      if (state_.has_stepped) return {false, "the job is training, and goes on"};
      tracker_.finish({Reason::failed, "a worker reports wrong usage"});
      return {true};
    case Command::Verb::store: {
      const StoreReply reply = store_.serve(MemberId::none, command.request);
      return {reply.error.empty(), reply.value.value_or(reply.error)};
    }
    default: break;
  }
  Answer answer = command.verb == Command::Verb::restart_all ? restarts_.request()
                                                             : requests_.add(command, now);
  if (!answer.granted) return answer;
  out_.info("{}", answer.text);
  replicate();
  advance();
  return answer;
}

void Coordinator::receive(MemberId from, MemberMessage message, Time now) {
  now_ = now;
  Member* member = members_.find(from);
  if (member == nullptr || phase() == Phase::ended) return;
  member->last_heard = now;
  // The answer to a request of the failover may arrive after the failover has won.
  if (std::holds_alternative<LastDecision>(message)) return;
  std::visit(
      [&](auto& content) {
        if constexpr (requires { this->handle(*member, content); }) {
          this->handle(*member, content);
        } else {
          this->evictor_.exclude({from, Cause::link, "it broke the protocol"}, now_);
          this->advance();
        }
      },
      message);
}

void Coordinator::lose(MemberId member, std::string evidence, Time now) {
  now_ = now;
  if (phase() == Phase::ended) return;
  failures_.note_death(member);
  evictor_.exclude({member, Cause::died, std::move(evidence)}, now_);
  advance();
}

void Coordinator::expect_newcomers(bool expected, Time now) {
  now_ = now;
  chooser_.expect_newcomers(expected);
  advance();
}

void Coordinator::commit_epoch(std::optional<EpochRecord> epoch, Time now) {
  now_ = now;
  seeks_lease_store_ = false;
  state_.uses_lease_store = epoch.has_value();
  replicate();
  epoch_ = std::move(epoch);
  ending_.proposed_at.reset();
  advance();
}

// Messages from members.

void Coordinator::handle(Member& member, Heartbeat& heartbeat) {
  const bool is_first_on_device = heartbeat.uses_device && !members_.uses_devices();
  const bool is_current = members_.note_heartbeat(member, heartbeat);
  failures_.note_step(member.step, now_);
  hangs_.note_extension(member);
  out_.send(member.id(),
            Alive{heartbeat.sent, std::max(hangs_.extended_deadline() - now_, Duration()),
                  failures_.outage_timeout()});
  if (phase() == Phase::running && heartbeat.generation == view_.generation) {
    if (is_current) {
      for (const StepTiming& timing : heartbeat.timings) status_.record_timing(member, timing);
      const std::optional<Fault>& fault = heartbeat.aborts_for;
      if (fault && fault->generation == view_.generation) tracker_.interrupt(*fault, now_);
    }
    if (auto wait = hangs_.find_futile_wait(member, heartbeat.awaited, now_))
      tracker_.interrupt(std::move(*wait), now_);
  }
  if (!member.leaving && !heartbeat.leaving) dismiss_duplicates(member);
  const bool is_first_step = !state_.has_stepped && heartbeat.step > 0;
  const bool wants_to_leave = heartbeat.leaving && !member.leaving;
  if (!is_first_step && !wants_to_leave && !is_first_on_device) return;
  if (is_first_step) state_.has_stepped = true;
  if (wants_to_leave) members_.mark_leaving(member);
  chooser_.reconsider_growth();
  advance();
}

/// A process that was started for this member's rank may be its replacement, arriving before its
/// death is known. One heartbeat does not prove otherwise, since the network may have held back the
/// last few. Those come all at once, so the proof is a second one after a pause.
void Coordinator::dismiss_duplicates(Member& member) {
  for (const auto& [id, first_heard] : std::exchange(member.duplicates, {})) {
    if (now_ < first_heard.value_or(now_) + policy_.heartbeat_interval()) {
      member.duplicates[id] = first_heard.value_or(now_);
    } else if (members_.spares().contains(id)) {
      dismiss(id, Admissions::duplicate_of(member.hello.rank.value()));
    }
  }
}

void Coordinator::handle(Member& member, const Declaration& declaration) {
  members_.remember_states(member, declaration.states);
  if (!conforms(member, declaration)) return advance();
  member.model_coords = declaration.model_coords;
}

/// A spare whose declaration differs from the job's is refused. If a participant's differs, nobody
/// can tell which one is right, so the job ends.
bool Coordinator::conforms(const Member& member, const Declaration& declaration) {
  const auto differs = members_.compare(declaration, member.participant);
  if (!differs) return true;
  if (member.participant) {
    tracker_.finish({Reason::mismatch, fmt::format("on {}, {}", member.name(), *differs)});
  } else {
    dismiss(member.id(), End::refusal(*differs));
  }
  return false;
}

void Coordinator::handle(Member& member, Report& report) {
  if (const char* why = reports_.why_invalid(member, report)) {
    evictor_.exclude({member.id(), Cause::link, why}, now_);
  } else if (conforms(member, report.declaration)) {
    reports_.accept(member, std::move(report), now_);
  }
  advance();
}

void Coordinator::handle(Member& member, ProbeReply& reply) {
  members_.keep_other_participants(member, reply.unreachable);
  links_.note_reply(member.id(), reply);
  advance();
}

void Coordinator::handle(Member& /*member*/, const Resumed& resumed) {
  if (resumed.generation != view_.generation) return;
  failures_.end_repair();
  status_.record_resumed(resumed.step, phase(), now_);
}

void Coordinator::handle(Member& member, const Saved& saved) {
  if (saved.is_written && !member.saved) tracker_.note_written_part();
  members_.mark_saved(member);
  advance();
}

void Coordinator::handle(Member& member, const Claim& claim) {
  const bool granted = state_.grant(claim.injection, member.id());
  replicate();  // Before the answer, because the injected fault may kill this very process.
  out_.send(member.id(), Answer{granted});
}

void Coordinator::handle(Member& /*member*/, const PeerDied& death) {
  lose(death.member, process_ended, now_);
}

void Coordinator::handle(Member& member, const BadDevice& /*bad*/) { members_.bar_device(member); }

void Coordinator::handle(Member& /*member*/, const Verdict& verdict) {
  const Member* culprit = members_.find(verdict.culprit);
  if (culprit != nullptr) members_.count_failure(*culprit);
  status_.record_verdict(verdict, culprit);
}

void Coordinator::handle(Member& member, const StopRequest& request) {
  if (!member.participant) return;
  if (request.aside != MemberId::none) {
    ending_.dispute = request;
    return;
  }
  stop_rules_.request_stop(member.name() + " has stopped the job: " + request.reason);
}

void Coordinator::handle(Member& member, const ProgramFailure& failure) {
  failures_.note_step(failure.step, now_);
  if (failure.site == ProgramFailure::Site::update) {
    evictor_.exclude({member.id(), Cause::died, failure.text}, now_);  // Its state is torn.
    return advance();
  }
  member.failure = failure;
}

void Coordinator::handle(Member& member, const Backtrace& backtrace) {
  if (!member.dump_requested_at) return;  // The member has reported after all.
  const std::string name = member.name();
  out_.events.emplace_back(trace::Stack{member.id(), view_.generation, backtrace.text});
  hangs_.evicts_suspects() ? evictor_.evict_hung(member, now_) : member.dump_requested_at.reset();
  status_.log_stack(name, backtrace.text);
  advance();
}

void Coordinator::handle(Member& /*member*/, const End& end) {
  tracker_.finish(restarts_.answer(end));
}

void Coordinator::handle(Member& /*member*/, StartUpLog& log) { chooser_.add_to_start_up_log(log); }

void Coordinator::handle(Member& member, const StoreRequest& request) {
  StoreReply reply = store_.serve(member.id(), request);
  out_.send(member.id(), std::move(reply));
}

/// Sends the CoordinatorState to all members, if it has changed.
void Coordinator::replicate() {
  state_.last_id = members_.last_id();
  state_.spares = static_cast<int>(members_.spares().size()) + admissions_.expected_spares(now_);
  if (state_ == last_replicated_) return;
  ++state_.revision;
  last_replicated_ = state_;
  for (const auto& [id, member] : members_) out_.send(id, state_);
}

// Deadlines.

void Coordinator::tick(Time now) {
  now_ = now;
  const Duration gap = now - std::exchange(last_tick_, now);
  if (!is_known(policy_) || phase() == Phase::ended) return;
  // If this process was paused, the silence of the members during the gap proves nothing.
  if (gap > 4 * policy_.heartbeat_interval()) tracker_.postpone(gap, now);
  replicate();
  store_.place_replicas();
  if (evictor_.evict_silent(epoch_.has_value(), now)) advance();
  if (evictor_.evict_stalled(now)) advance();
  check_phase();
  if (phase() != Phase::running) return;
  if (auto why = hangs_.check_all_ranks(failures_.furthest_step() + 1, now)) {
    tracker_.save_and_stop(std::move(*why));
  } else if (!ending_.sent_yield && (chooser_.replace_straggler(status_.stragglers(), now) ||
                                     restarts_.wants_boundary(now))) {
    advance();
  }
}

void Coordinator::check_phase() {
  if (phase() == Phase::gathering && now_ >= tracker_.began() + policy_.join_timeout) {
    admissions_.stop_waiting();
    advance();
  } else if (phase() == Phase::collecting && ending_.retry_at && now_ >= *ending_.retry_at) {
    advance();
  } else if (phase() == Phase::running && chooser_.is_growth_due(now_) && !ending_.sent_yield) {
    chooser_.reconsider_growth();
    advance();
  } else if (phase() == Phase::running && requests_.has_used_grace(0.5, now_)) {
    tracker_.interrupt({Cause::membership, 0, MemberId::none, -1,
                        "no step boundary came within half the grace period"},
                       now_);
    advance();
  }
  // A decision needs every report, but the grace period does not wait for a member that is in a
  // long computation. That costs steps if the whole job stops, or if the leavers hold a last copy.
  if (phase() != Phase::collecting || members_.all_reported() ||
      !requests_.has_used_grace(0.6, now_))
    return;
  std::set<MemberId> leavers;
  for (const auto& [id, member] : members_) {
    if (member.asks_to_leave) leavers.insert(id);
  }
  if (state_.stopping || failures_.hold_last_copy(leavers)) {
    tracker_.save_and_stop("the job was asked to stop, and no step boundary came");
  }
}

/// Sends a spare away. That is no fault, and ends no generation.
void Coordinator::dismiss(MemberId id, End end) {
  end.reason == Reason::drained ? out_.info("member {} has left", number_of(id))
                                : out_.warn("member {}: {}", number_of(id), end.message);
  out_.send(id, std::move(end));
  members_.remove(id);
  links_.forget(id);
  replicate();
}

// From one generation to the next.

/// Does whatever the last event has made possible.
void Coordinator::advance() {
  if (!is_known(policy_)) return;
  if (phase() < Phase::saving) {
    Admissions::Review review = admissions_.review_spares();
    for (const MemberId id : review.overtaken) chooser_.skip_ahead(id, now_);
    for (auto& [id, end] : review.dismissals) dismiss(id, std::move(end));
  }
  if (phase() == Phase::gathering) form_initial_view();
  if (phase() < Phase::saving && members_.all_finished()) {
    const auto began_as_zero = [](const Member& m) { return m.participant && m.initial_rank == 0; };
    tracker_.finish({.reason = Reason::finished,
                     .message = "the job has finished",
                     .save = ending_.lost_member,
                     .lacks_rank_zero = !members_.any(began_as_zero)});
  }
  if (phase() == Phase::running) request_boundary();
  if (phase() == Phase::collecting && members_.all_reported()) decide();
  if (phase() == Phase::saving && members_.all_saved()) {
    tracker_.finish(restarts_.after_saving().value_or(
        End{Reason::stopped, status_.incident().value().summary}));
  }
}

/// If an initial member is absent, the job begins with an ordinary recovery.
void Coordinator::form_initial_view() {
  std::optional<View> view = admissions_.initial_view();
  if (!view) return;
  if (seeks_lease_store_ && policy_.can_save()) {
    if (!std::exchange(ending_.proposed_at, now_)) out_.proposal = EpochRecord{};
    return;
  }
  members_.adopt(std::move(*view));
  tracker_.enter(Phase::running, now_);
  // The Stop goes before the decision, so that no member starts an operation with a vacant rank.
  for (const Rank rank : admissions_.absent()) {
    tracker_.interrupt(
        {Cause::died, 0, MemberId::none, rank, "it was gone before the job had formed"}, now_);
  }
  out_.send(MemberId::none,
            Decision{.action = Decision::Action::start, .delta = delta_between(nullptr, view_)});
  for (const auto& [id, member] : members_) {
    member.participant ? out_.initial_members.push_back(id) : out_.send(id, members_.peer_list());
  }
}

/// Asks the ranks to report at the next step boundary, if there is something to do there.
void Coordinator::request_boundary() {
  requests_.start_grace_period(now_);
  if (ending_.sent_yield) return;
  const bool restarts = restarts_.wants_boundary(now_);
  if (!restarts && !requests_.need_decision() && !state_.paused && !chooser_.wants_growth(now_)) {
    return;
  }
  ending_.sent_yield = true;
  ending_.sent_snapshot_yield = restarts;
  const bool may_shrink = members_.leaver() != nullptr && restarts_.can_resize();
  for (const auto& [id, member] : members_) {
    if (member.rank >= 0) out_.send(id, Yield{restarts || may_shrink});
  }
}

/// Runs once every participant has reported, and again after each event until it gets through.
void Coordinator::decide() {
  ending_.retry_at.reset();
  if (state_.paused && !ending_.fault && !requests_.need_decision()) return status_.record_pause();
  if (!status_.incident()) tracker_.enter(Phase::collecting, now_);  // A pause has ended.
  if (!ending_.deciding_since) ending_.deciding_since = now_;

  if (!evictor_.are_links_checked(now_)) return;
  if (auto deadlock = hangs_.diagnose_timeout(ending_, now_))
    return tracker_.finish(std::move(*deadlock));
  if (!evictor_.is_fenced(now_)) return;
  if (const Invitations voters = stop_rules_.release_last_voters(); !voters.offers.empty()) {
    return chooser_.send_offers(voters, now_);
  }
  if (auto failed = stop_rules_.settle_program_failures(ending_)) {
    evictor_.exclude(std::move(*failed), now_);
    return advance();
  }
  if (auto bad = stop_rules_.settle_bad_device(ending_)) {
    evictor_.exclude(std::move(*bad), now_);
    return advance();
  }
  stop_rules_.settle_dispute(ending_);
  // A first step that only dead members have committed is discarded like any other.
  if (state_.has_stepped && members_.is_before_first_step()) {
    state_.has_stepped = false;
    replicate();
  }
  std::string stop = stop_rules_.why_stop(members_.position(), ending_, now_);
  const bool must_stop = !stop.empty();
  if (auto end = must_stop ? std::nullopt : restarts_.at_boundary(ending_, stop)) {
    return tracker_.finish(std::move(*end));
  }
  // A job that can go on smaller does not wait long for a replacement that may never come.
  const Duration patience =
      restarts_.can_resize() ? policy_.min_outage_timeout() : policy_.join_timeout;
  auto choice = chooser_.choose(std::move(stop), patience, ending_, now_);
  if (auto end = must_stop ? std::nullopt : restarts_.instead_of(choice)) {
    return tracker_.finish(std::move(*end));
  }
  if (auto* end = std::get_if<End>(&choice)) return tracker_.finish(std::move(*end));
  auto* ready = std::get_if<Plan>(&choice);
  if (ready == nullptr || awaits_spares(ready->decision)) return;
  if (is_epoch_committed(ready->decision)) carry_out(std::move(*ready));
}

/// A successor does not shrink the job while its predecessor's spares may still be looking for it.
bool Coordinator::awaits_spares(const Decision& decision) {
  const bool shrinks =
      decision.action == Decision::Action::resume && decision.view.world() < view_.world();
  if (!shrinks || admissions_.expected_spares(now_) == 0 || requests_.is_in_grace_period())
    return false;
  ending_.retry_at = admissions_.spares_deadline();
  return true;
}

/// A generation may begin only once the lease store holds its record. The plan is made again when
/// the store answers, because members may have died meanwhile. An emergency checkpoint and a close
/// commit no step, so they need no record.
bool Coordinator::is_epoch_committed(const Decision& decision) {
  if (!epoch_ || decision.action != Decision::Action::resume) return true;
  EpochRecord wanted = EpochRecord::of(decision.view);
  wanted.term = term_;
  if (!ending_.proposed_at) {
    if (wanted == *epoch_) return true;
    ending_.proposed_at = now_;
    out_.proposal = std::move(wanted);
  }
  ending_.retry_at = *ending_.proposed_at + policy_.join_timeout;
  return false;
}

/// Begins the next generation.
void Coordinator::carry_out(Plan plan) {
  Decision& decision = plan.decision;
  const bool saves = decision.saves();
  stop_rules_.count_retry(decision, ending_, now_);
  status_.record_decision(plan);
  requests_.carry_out(decision);
  decision.undoes_opening = ending_.undoes_opening;
  decision.uses_device =
      members_.any([](const Member& each) { return each.report && each.report->uses_device; });
  tracker_.enter(saves ? Phase::saving : Phase::running, now_);
  ending_ = {};
  hangs_.begin_generation();
  if (!saves) failures_.clear_unfenced();
  failures_.begin_repair(chooser_.install(decision));
  replicate();  // Otherwise a successor would wait for a spare that has a rank by now.
  chooser_.announce(std::move(decision));
  if (!saves) request_boundary();
  tracker_.expect_parts(members_.participants());
}

}  // namespace regroup::protocol
