#include "recovery/protocol/coordinator/coordinator.hpp"

#include <algorithm>
#include <set>
#include <vector>

#include "recovery/protocol/abridge.hpp"

namespace regroup::protocol {
namespace {

using Reason = End::Reason;

bool is_loss(Cause cause) {
  return cause == Cause::died || cause == Cause::frozen || cause == Cause::hung;
}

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
  enter(last.saves() ? Phase::saving : Phase::running);
  if (last.saves()) status_.open_incident(now) = {now, true, to_string(last.fault)};
  if (admissions_.restore(handover, now)) interrupt(lost_in_recovery(view_.generation));
  for (int index = 0; index < view_.participants(); ++index) {
    const Peer& peer = view_.peer(index);
    if (members_.contains(peer.member)) continue;
    const Rank rank = view_.rank_at(index);
    failures_.note_abandoned_copy();  // A member that finds no coordinator saves by itself.
    if (handover.missing.contains(peer.member)) {
      failures_.add_unfenced(peer.member, rank, now);
      interrupt({Cause::frozen, 0, peer.member, rank, "it has not answered the new coordinator"});
      failures_.request_kill(peer, now);
    } else if (!last.stranded || !peer.endpoint.empty()) {
      interrupt({Cause::died, 0, peer.member, rank, process_ended});
    }
  }
  expect_newcomers(handover.expects_newcomers, now);
}

void Coordinator::follow_restart(const CoordinatorState& last, const Restart& restart) {
  for (const auto& grant : last.grants) state_.grant(grant.injection, MemberId::none);
  state_.restarts = last.restarts;
  restarts_.follow(restart);
}

// Events from the driver.

Admission Coordinator::join(Hello hello, Time now) {
  now_ = now;
  if (outcome_ && hello.rank) return *outcome_;
  if (phase_ >= Phase::saving) return End{Reason::finished, "the job has ended"};
  if (auto end = restarts_.redirect(hello)) return *end;
  if (!is_known(policy_)) {
    policy_ = hello.policy;
    phase_began_ = last_tick_ = now;
  }
  if (const std::optional<End> refusal = admissions_.check(hello)) {
    if (refusal->reason == Reason::mismatch) finish(*refusal);
    return outcome_.value_or(*refusal);
  }
  const MemberId id = admissions_.admit(std::move(hello), now);
  if (phase_ != Phase::gathering) replicate();
  chooser_.reconsider_growth();
  advance();
  return id;
}

Admission Coordinator::rejoin(const Rejoin& rejoin, Time now) {
  now_ = now;
  const MemberId id = rejoin.hello.peer.member;
  const Member* known = members_.find(id);
  if (known != nullptr && outcome_) return known->participant ? *outcome_ : End::of_spare();
  // Only a predecessor's spare can still come back. Any other caller has lost its connection to
  // this coordinator or has missed the failover, and both count as its death.
  if (known != nullptr || view_.has_rank(id) || phase_ == Phase::gathering) {
    return End::left_behind();
  }
  if (auto end = admissions_.readmit_spare(rejoin, phase_ >= Phase::saving, now)) return *end;
  admissions_.welcome(id);
  out_.send(id, members_.peer_list());
  chooser_.reconsider_growth();
  advance();
  return id;
}

Answer Coordinator::command(const Command& command, Time now) {
  now_ = now;
  if (phase_ >= Phase::saving) return {false, "the job is ending"};
  switch (command.verb) {
    case Command::Verb::absent:
      if (phase_ != Phase::gathering) return {false, "the job has formed"};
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
      finish({Reason::failed, "a worker reports wrong usage"});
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
  if (member == nullptr || phase_ == Phase::ended) return;
  member->last_heard = now;
  // The answer to a request of the failover may arrive after the failover has won.
  if (std::holds_alternative<LastDecision>(message)) return;
  std::visit(
      [&](auto& content) {
        if constexpr (requires { this->handle(*member, content); }) {
          this->handle(*member, content);
        } else {
          this->exclude({from, Cause::link, "it broke the protocol"});
          this->advance();
        }
      },
      message);
}

void Coordinator::lose(MemberId member, std::string evidence, Time now) {
  now_ = now;
  if (phase_ == Phase::ended) return;
  failures_.note_death(member);
  exclude({member, Cause::died, std::move(evidence)});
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
  const bool is_current = members_.note_heartbeat(member, heartbeat);
  failures_.note_step(member.step, now_);
  hangs_.note_extension(member);
  out_.send(member.id(),
            Alive{heartbeat.sent, std::max(hangs_.extended_deadline() - now_, Duration()),
                  failures_.outage_timeout()});
  if (phase_ == Phase::running && heartbeat.generation == view_.generation) {
    if (is_current) {
      for (const StepTiming& timing : heartbeat.timings) status_.record_timing(member, timing);
      const std::optional<Fault>& fault = heartbeat.aborts_for;
      if (fault && fault->generation == view_.generation) interrupt(*fault);
    }
    for (const MemberId id : heartbeat.awaited) {
      const Member* awaited = members_.find(id);
      if (awaited == nullptr || !awaited->has_finished()) continue;
      // The finished member's last data may be on its way, or have arrived since this heartbeat.
      if (now_ <= awaited->stall_received + policy_.heartbeat_timeout) continue;
      interrupt({Cause::timeout, 0, id, awaited->rank,
                 fmt::format("it has finished, but {} still waits for it", member.name())});
    }
  }
  // A process that was started for this member's rank might have been its replacement, arriving
  // before its death is known. This heartbeat proves otherwise, unless the member is leaving.
  if (!member.leaving && !heartbeat.leaving) {
    for (const MemberId id : std::exchange(member.duplicates, {})) {
      if (members_.spares().contains(id)) dismiss(id, Admissions::duplicate_of(*member.hello.rank));
    }
  }
  const bool is_first_step = !state_.has_stepped && heartbeat.step > 0;
  const bool wants_to_leave = heartbeat.leaving && !member.leaving;
  if (!is_first_step && !wants_to_leave) return;
  if (is_first_step) state_.has_stepped = true;
  if (wants_to_leave) members_.mark_leaving(member);
  chooser_.reconsider_growth();
  advance();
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
    finish({Reason::mismatch, fmt::format("on {}, {}", member.name(), *differs)});
  } else {
    dismiss(member.id(), End::refusal(*differs));
  }
  return false;
}

void Coordinator::handle(Member& member, Report& report) {
  const bool is_due = member.participant ? report.generation == view_.generation ||
                                               report.activity == Activity::finished
                                         : member.offered_at && !report.progress;
  if (!report.has_same_states || !member.states) {
    members_.remember_states(member, report.declaration.states);
  }
  if (member.report || !is_due) {
    exclude({member.id(), Cause::link, "it reported out of turn"});
  } else if (!expand(report, *member.states)) {
    exclude({member.id(), Cause::link, "it holds something that lies outside its state"});
  } else if (conforms(member, report.declaration)) {
    accept_report(member, std::move(report));
  }
  advance();
}

void Coordinator::accept_report(Member& member, Report report) {
  const bool has_finished = report.activity == Activity::finished;
  const bool halts_generation = report.progress && !has_finished;
  std::optional<Fault> fault = report.fault;
  if (fault && fault->cause == Cause::timeout && fault->member != MemberId::none) {
    // The member that was awaited may have been waiting too, so nobody is blamed yet.
    fault = {Cause::timeout, fault->generation, MemberId::none, -1,
             fmt::format("on {}, {}", member.name(), fault->evidence)};
  }
  if (report.progress && report.progress->committed.step > 0) state_.has_stepped = true;
  members_.keep_other_participants(member, report.unreachable);
  const std::vector<MemberId> unreachable = std::move(report.unreachable);
  members_.store_report(member, std::move(report));
  failures_.note_step(member.step, now_);
  chooser_.reconsider_growth();
  if (!halts_generation) {
    // The program has caught what a body threw and has finished, while the others wait in that
    // step.
    if (has_finished && fault && fault->cause == Cause::application &&
        fault->generation == view_.generation && !members_.all_finished()) {
      interrupt(*fault);
    }
    return;
  }
  for (const MemberId id : unreachable) {
    links_.suspect(member.id(), id);
    if (!fault || fault->cause != Cause::link) continue;
    // The outage that has cost the member its link may have delayed this report too.
    const Time lost_at = phase_ == Phase::collecting ? phase_began_ : now_;
    links_.note_loss(member.id(), id, view_.generation, failures_.furthest_step(), lost_at,
                     policy_.heartbeat_timeout);
    ending_.lost_link = true;
  }
  // The coordinator learns of deaths at first hand, and later reports only repeat them.
  if (fault && (!ending_.fault || fault->cause == Cause::timeout)) interrupt(*fault);
  if (phase_ == Phase::running) enter(Phase::collecting);
}

void Coordinator::handle(Member& member, ProbeReply& reply) {
  members_.keep_other_participants(member, reply.unreachable);
  links_.note_reply(member.id(), reply);
  advance();
}

void Coordinator::handle(Member& /*member*/, const Resumed& resumed) {
  if (resumed.generation != view_.generation) return;
  failures_.end_repair();
  status_.record_resumed(resumed.step, phase_, now_);
}

void Coordinator::handle(Member& member, const Saved& saved) {
  if (saved.is_written && !member.saved) --unwritten_parts_;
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
    exclude({member.id(), Cause::died, failure.text});  // Its state is torn.
    return advance();
  }
  member.failure = failure;
}

void Coordinator::handle(Member& member, const Backtrace& backtrace) {
  if (!member.dump_requested_at) return;  // The member has reported after all.
  const std::string name = member.name();
  out_.events.emplace_back(trace::Stack{member.id(), view_.generation, backtrace.text});
  hangs_.evicts_suspects() ? evict_hung(member) : member.dump_requested_at.reset();
  status_.log_stack(name, backtrace.text);
  advance();
}

void Coordinator::handle(Member& /*member*/, const End& end) { finish(restarts_.answer(end)); }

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
  if (!is_known(policy_) || phase_ == Phase::ended) return;
  if (gap > 4 * policy_.heartbeat_interval()) {
    // This process was paused, so the members' silence during the gap proves nothing.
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
  store_.place_replicas();
  check_members();
  check_phase();
  if (phase_ != Phase::running) return;
  if (auto why = hangs_.check_all_ranks(failures_.furthest_step() + 1, now)) {
    save_and_stop(std::move(*why));
  } else if (!ending_.sent_yield && (chooser_.replace_straggler(status_.stragglers(), now) ||
                                     restarts_.wants_boundary(now))) {
    advance();
  }
}

void Coordinator::check_members() {
  const std::vector<Exclusion> silent = failures_.find_silent(epoch_.has_value(), now_);
  for (const Exclusion& exclusion : silent) exclude(exclusion);
  if (!silent.empty()) advance();

  hangs_.refresh_extensions();
  if (phase_ == Phase::ended || failures_.is_waiting(now_)) return;
  if (phase_ == Phase::collecting) hangs_.suspect_unreported(ending_, phase_began_, now_);
  const std::vector<MemberId> hung = hangs_.find_unresponsive(now_);
  const std::vector<Exclusion> overdue = failures_.find_overdue(phase_, phase_began_, now_);
  for (const MemberId id : hung) evict_hung(members_.at(id));
  for (const Exclusion& exclusion : overdue) exclude(exclusion);
  if (!hung.empty() || !overdue.empty()) advance();
}

void Coordinator::check_phase() {
  if (phase_ == Phase::gathering && now_ >= phase_began_ + policy_.join_timeout) {
    admissions_.stop_waiting();
    advance();
  } else if (phase_ == Phase::collecting && ending_.retry_at && now_ >= *ending_.retry_at) {
    advance();
  } else if (phase_ == Phase::running && chooser_.is_growth_due(now_) && !ending_.sent_yield) {
    chooser_.reconsider_growth();
    advance();
  } else if (phase_ == Phase::running && requests_.has_used_grace(0.5, now_)) {
    interrupt({Cause::membership, 0, MemberId::none, -1,
               "no step boundary came within half the grace period"});
    advance();
  }
  // A decision needs every report, but the grace period does not wait for a member that is in a
  // long computation. That costs steps if the whole job stops, or if the leavers hold a last copy.
  if (phase_ != Phase::collecting || members_.all_reported() ||
      !requests_.has_used_grace(0.6, now_))
    return;
  std::set<MemberId> leavers;
  for (const auto& [id, member] : members_) {
    if (member.asks_to_leave) leavers.insert(id);
  }
  if (state_.stopping || failures_.hold_last_copy(leavers)) {
    save_and_stop("the job was asked to stop, and no step boundary came");
  }
}

// Removing members.

/// Removes a member that has failed, and ends the generation if that needs the member.
void Coordinator::exclude(Exclusion exclusion) {
  auto& [id, cause, evidence, saves] = exclusion;
  const Member* member = members_.find(id);
  if (member == nullptr) return;
  const Fault fault = members_.fault_of(id, cause, std::move(evidence));
  const bool is_needed = member->is_needed();
  const bool is_normal_exit = member->has_finished() && cause == Cause::died;
  if (phase_ == Phase::gathering && fault.rank >= 0) admissions_.mark_absent(fault.rank);
  if (!is_normal_exit) members_.count_failure(*member);
  out_.send(id, End{Reason::evicted, "this member was evicted: " + to_string(fault), saves});
  if (cause != Cause::died) {
    const Time lease_expiry = member->last_heard + policy_.heartbeat_timeout;
    if (is_needed) failures_.add_unfenced(id, fault.rank, lease_expiry);
    if (!saves) failures_.request_kill(member->hello.peer, now_);
  }
  members_.remove(id);
  links_.forget(id);
  chooser_.reconsider_growth();

  // interrupt() records the first fault of a generation and every loss. The rest is recorded here.
  const bool interrupts = is_needed && phase_ != Phase::saving;
  const bool is_news =
      !is_loss(cause) && cause != Cause::arithmetic;  // The ranks have reported it.
  const bool is_quiet = is_normal_exit || cause == Cause::arithmetic;
  if (interrupts ? ending_.fault && is_news : !is_quiet) status_.record_fault(fault);
  // The hung member may have blocked others outside the library. They get their time to report
  // again.
  if (cause == Cause::hung && ending_.timeout_reported) ending_.timeout_reported = now_;
  if (interrupts) {
    interrupt(fault);
    ending_.lost_member = true;
  }
}

/// If the member holds a last copy, the job stops instead: another of the member's threads can
/// still save that copy.
void Coordinator::evict_hung(const Member& member) {
  if (phase_ == Phase::ended) return;
  if (!failures_.hold_last_copy({member.id()})) {
    return exclude({member.id(), Cause::hung, member.hang_evidence});
  }
  const Fault fault = members_.fault_of(member.id(), Cause::hung, member.hang_evidence);
  status_.record_fault(fault);
  save_and_stop(to_string(fault) + "; it holds the only copy of some state");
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
  if (phase_ < Phase::saving) {
    for (auto& [id, end] : admissions_.review_spares(now_)) dismiss(id, std::move(end));
  }
  if (phase_ == Phase::gathering) form_initial_view();
  if (phase_ < Phase::saving && members_.all_finished()) {
    const auto began_as_zero = [](const Member& m) { return m.participant && m.initial_rank == 0; };
    finish({.reason = Reason::finished,
            .message = "the job has finished",
            .save = ending_.lost_member,
            .lacks_rank_zero = !members_.any(began_as_zero)});
  }
  if (phase_ == Phase::running) request_boundary();
  if (phase_ == Phase::collecting && members_.all_reported()) decide();
  if (phase_ == Phase::saving && members_.all_saved()) {
    finish(restarts_.after_saving().value_or(
        End{Reason::stopped, status_.incident().value().summary}));
  }
}

void Coordinator::enter(Phase phase) {
  phase_ = phase;
  phase_began_ = now_;
  ending_.deciding_since.reset();
  if (phase == Phase::collecting) status_.open_incident(now_);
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
  enter(Phase::running);
  // The Stop goes before the decision, so that no member starts an operation with a vacant rank.
  for (const Rank rank : admissions_.absent()) {
    interrupt({Cause::died, 0, MemberId::none, rank, "it was gone before the job had formed"});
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

/// Ends the generation. The loss of a member replaces an earlier fault as the cause, because that
/// fault was probably what a survivor noticed of the loss.
void Coordinator::interrupt(Fault fault) {
  if (phase_ != Phase::running && phase_ != Phase::collecting) return;
  fault.generation = view_.generation;
  const bool is_first = !ending_.fault;
  if (fault.cause == Cause::timeout && !ending_.timeout_reported) ending_.timeout_reported = now_;
  if (!is_first && !is_loss(fault.cause)) return;
  ending_.deciding_since.reset();
  if (fault.cause != Cause::membership) status_.record_fault(fault);
  if (is_first || !ending_.lost_member || ending_.fault->member == MemberId::none) {
    ending_.fault = fault;
  }
  if (is_loss(fault.cause)) ending_.lost_member = true;
  if (!is_first) return;

  enter(Phase::collecting);
  if (fault.cause != Cause::membership) status_.open_incident(now_).has_fault = true;
  for (const auto& [id, member] : members_) {
    if (member.participant && !member.report) out_.send(id, Stop{fault});
  }
}

/// Runs once every participant has reported, and again after each event until it gets through.
void Coordinator::decide() {
  ending_.retry_at.reset();
  if (state_.paused && !ending_.fault && !requests_.need_decision()) return status_.record_pause();
  if (!status_.incident()) enter(Phase::collecting);  // A pause has ended.
  if (!ending_.deciding_since) ending_.deciding_since = now_;

  if (!are_links_checked()) return;
  if (auto deadlock = hangs_.diagnose_timeout(ending_, now_)) return finish(std::move(*deadlock));
  if (!is_fenced()) return;
  if (auto failed = stop_rules_.settle_program_failures(ending_)) {
    exclude(std::move(*failed));
    return advance();
  }
  if (auto bad = stop_rules_.settle_bad_device(ending_)) {
    exclude(std::move(*bad));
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
    return finish(std::move(*end));
  }
  // A job that can go on smaller does not wait long for a replacement that may never come.
  const Duration patience =
      restarts_.can_resize() ? policy_.min_outage_timeout() : policy_.join_timeout;
  auto choice = chooser_.choose(std::move(stop), patience, ending_, now_);
  if (auto end = must_stop ? std::nullopt : restarts_.instead_of(choice)) {
    return finish(std::move(*end));
  }
  if (auto* end = std::get_if<End>(&choice)) return finish(std::move(*end));
  auto* ready = std::get_if<Plan>(&choice);
  if (ready == nullptr || awaits_spares(ready->decision)) return;
  if (is_epoch_committed(ready->decision)) carry_out(std::move(*ready));
}

/// Returns false while members are probing their links. Then it evicts for the broken ones.
bool Coordinator::are_links_checked() {
  for (auto& [id, request] : links_.next_requests()) out_.send(id, std::move(request));
  if (!links_.has_all_replies()) return false;
  for (const MemberId id : links_.conclude()) {
    exclude({id, Cause::link, "other members cannot reach it"});
  }
  return true;
}

/// Returns false while an excluded member may still act on the old view.
bool Coordinator::is_fenced() {
  const auto [fenced_at, may_be_training] = failures_.fence();
  if (now_ < fenced_at) {
    ending_.retry_at = fenced_at;
    return false;
  }
  if (may_be_training) {
    finish({Reason::stopped, "no rank can be reached, and they may be training on"});
  }
  return !may_be_training;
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
  enter(saves ? Phase::saving : Phase::running);
  ending_ = {};
  hangs_.begin_generation();
  if (!saves) failures_.clear_unfenced();
  failures_.begin_repair(chooser_.install(decision));
  replicate();  // Otherwise a successor would wait for a spare that has a rank by now.
  chooser_.announce(std::move(decision));
  if (!saves) request_boundary();
  unwritten_parts_ = members_.participants();
}

/// Ends the job with no decision. Each member saves its last commit by itself, on another thread if
/// its training thread is busy.
void Coordinator::save_and_stop(std::string why) {
  finish({.reason = Reason::stopped, .message = std::move(why), .save = true});
}

void Coordinator::finish(End end) {
  if (phase_ == Phase::ended) return;
  if (end.reason == Reason::state_lost && failures_.furthest_step() > 0) {
    end.message += fmt::format("; the steps after the last checkpoint, up to {}, are lost",
                               failures_.furthest_step());
    end.save = failures_.has_abandoned_copies();
  }
  if (end.reason == Reason::mismatch || end.reason == Reason::failed) end.save = state_.has_stepped;
  end.is_saved = phase_ == Phase::saving && unwritten_parts_ == 0;
  if (end.restart) {
    for (auto& [id, own] : restarts_.address(end)) out_.send(id, std::move(own));
  } else {
    for (const auto& [id, member] : members_) {
      out_.send(id, member.participant || member.rank >= 0 ? end : End::of_spare());
    }
  }
  out_.record_end(end);
  outcome_ = std::move(end);
  phase_ = Phase::ended;
}

}  // namespace regroup::protocol
