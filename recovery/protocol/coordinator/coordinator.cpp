// What the coordinator hears from members, launchers and operators.

#include "recovery/protocol/coordinator/coordinator.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "recovery/protocol/abridge.hpp"
#include "src/base/units.hpp"

namespace regroup::protocol {

using Reason = Terminated::Reason;

namespace {

std::string rank_is_taken(Rank rank) {
  return fmt::format(
      "another process has joined as rank {}, and is alive; if this one is of "
      "another job, that needs a port of its own",
      rank);
}

}  // namespace

Effects&& Effects::spelt_out() && {
  for (auto& [to, order] : std::exchange(orders, {})) {
    if (to != MemberId::none) {
      orders.emplace_back(to, std::move(order));
      continue;
    }
    for (const MemberId initial_member : initial_members)
      orders.emplace_back(initial_member, order);
  }
  return std::move(*this);
}

Coordinator::Admission Coordinator::join(Hello hello, Time now) {
  now_ = now;
  const auto refuse = [&](const std::string& why) {
    note(true, fmt::format("refused process {} on {}: {}", hello.pid, hello.peer.host, why));
    return End::refusal(why);
  };
  if (takeover_) return NotLeader{};
  if (outcome_ && hello.rank) return *outcome_;
  if (phase_ >= Phase::saving) return End{Reason::finished, "the job has ended"};
  if (members_.size() >= 2 * max_ranks) return refuse("the job has too many members");

  std::optional<Rank> initial_member = phase_ == Phase::gathering ? hello.rank : std::nullopt;
  if (initial_member && absent_initial_members_.contains(*initial_member)) initial_member.reset();
  Member* namesake = hello.rank ? members_.find(initial_member_id(*hello.rank)) : nullptr;
  if (initial_member && namesake != nullptr) return refuse(rank_is_taken(*initial_member));
  if (!policy_) {
    policy_ = hello.policy;
    phase_began_ = last_tick_ = now;
  }
  if (const auto differs = difference(hello.policy, *policy_)) {
    if (!initial_member) return refuse(*differs);
    finish({Reason::mismatch,
            fmt::format("rank {} has other options: {}", *initial_member, *differs)});
    return outcome_.value();
  }
  if (const auto objection = members_.objection(hello)) return refuse(*objection);

  const MemberId id = members_.add(std::move(hello), initial_member, now).id();
  if (namesake != nullptr) namesake->rivals.push_back(id);
  record_arrival(*members_.find(id));
  welcome(id);
  if (phase_ != Phase::gathering) {
    send(id, peer_list());
    replicate();
  }
  may_grow_ = true;
  advance();
  return id;
}

void Coordinator::receive(MemberId from, MemberMessage request, Time now) {
  now_ = now;
  if (phase_ == Phase::ended) return;
  if (std::holds_alternative<Superseded>(request)) {
    has_lost_leadership_ = true;
    phase_ = Phase::ended;
    return;
  }
  if (takeover_) {
    if (const auto* death = std::get_if<PeerDied>(&request)) {
      return lose(death->member, "its process ended", now);
    }
    auto* last_decision = std::get_if<LastDecision>(&request);
    if (last_decision == nullptr || !takeover_->present().contains(from)) return;
    last_decision->decision.view = std::move(last_decision->view);
    takeover_->adopt(std::move(last_decision->decision));
    return convene();
  }
  Member* member = members_.find(from);
  if (member == nullptr) return;
  member->last_heard = now;
  std::visit(
      [&](auto& message) {
        if constexpr (requires { this->handle(*member, message); }) {
          this->handle(*member, message);
        } else if (!std::holds_alternative<LastDecision>(request)) {  // That one is only late.
          this->exclude(from, Cause::link, "it broke the protocol");
          this->advance();
        }
      },
      request);
}

void Coordinator::lose(MemberId member, std::string evidence, Time now) {
  now_ = now;
  if (phase_ == Phase::ended) return;
  if (takeover_) {
    takeover_->lose(member);
    return convene();
  }
  unfenced_.erase(member);
  exclude(member, Cause::died, std::move(evidence));
  advance();
}

void Coordinator::note_refusal(MemberId member, Time now) {
  now_ = now;
  if (phase_ == Phase::ended || !takeover_) return;
  takeover_->note_refusal(member);
  convene();
}

void Coordinator::expect_newcomers(bool expected, Time now) {
  now_ = now;
  expects_newcomers_ = expected;
  advance();
}

void Coordinator::commit_epoch(std::optional<EpochRecord> epoch, Time now) {
  now_ = now;
  seeks_lease_store_ = false;
  replicated_.uses_lease_store = epoch.has_value();
  replicate();
  epoch_record_ = std::move(epoch);
  ending_.proposed.reset();
  advance();
}

Answer Coordinator::command(const Command& command, Time now) {
  now_ = now;
  if (command.verb == Command::Verb::status) return {true, trace::to_json(status(now))};
  if (takeover_) return {false, "the job is changing its coordinator; try again", true};
  if (phase_ >= Phase::saving) return {false, "the job is ending"};
  Answer answer{true};
  switch (command.verb) {
    case Command::Verb::drain: {
      Member* member = members_.holder_of(command.rank);
      if (member == nullptr) return {false, fmt::format("nobody has rank {}", command.rank)};
      answer.text = member->name() + " leaves at the next step boundary";
      members_.mark_leaving(*member);
      break;
    }
    case Command::Verb::pause:
      answer.text = "the job pauses at the next step boundary";
      replicated_.paused = true;
      break;
    case Command::Verb::proceed:
      if (!replicated_.paused) return {false, "the job is not paused"};
      answer.text = "the job continues";
      replicated_.paused = false;
      break;
    case Command::Verb::checkpoint:
      if (policy_ && !policy_->can_save()) return {false, "the job has no checkpoint folder"};
      answer.text = "the job saves at the next step boundary";
      checkpoint_wanted_ = true;
      break;
    case Command::Verb::stop:
      answer.text = "the job stops at the next step boundary";
      replicated_.stopping = true;
      // Here too, as a recovery that is under way must not outlast the grace period.
      if (!urgent_since_) urgent_since_ = now;
      break;
    case Command::Verb::absent:
      if (phase_ != Phase::gathering) return {false, "the job has formed"};
      if (command.rank < 0 || command.rank >= (policy_ ? policy_->world_size : max_ranks)) {
        return {false, fmt::format("the job has no rank {}", command.rank)};
      }
      absent_initial_members_.insert(command.rank);
      lose(initial_member_id(command.rank), "its process ended", now);
      return {true, "the job will not wait for that rank"};
    case Command::Verb::restart:
      if (replicated_.stopping || replicated_.restarts >= command.rank)
        return {false, "no restart is left"};
      ++replicated_.restarts;
      return answer;
    case Command::Verb::abandon:
      if (replicated_.has_stepped) return {false, "the job is training, and goes on"};
      finish({Reason::failed, "a worker reports wrong usage"});
      return answer;
    case Command::Verb::status: break;
  }
  note(false, answer.text);
  replicate();
  advance();
  return answer;
}

void Coordinator::handle(Member& member, Heartbeat& heartbeat) {
  hear_doings(member, heartbeat);
  send(member.id(), Alive{heartbeat.sent, std::max(extended_deadline_ - now_, Duration()),
                          patience_with_silence()});
  if (phase_ == Phase::running && heartbeat.generation == view_.generation) {
    for (const MemberId id : heartbeat.awaited) {
      const Member* awaited = members_.find(id);
      if (awaited == nullptr || !awaited->has_finished()) continue;
      // Its last message may be on its way, or have arrived since this heartbeat left.
      if (now_ <= awaited->stall_heard + policy().heartbeat_timeout) continue;
      interrupt({Cause::timeout, view_.generation, id, awaited->rank,
                 fmt::format("it has finished, but {} still waits for it", member.name())});
    }
  }
  if (!member.leaving && !heartbeat.leaving) refuse_rivals(member);
  const bool first_step = !replicated_.has_stepped && heartbeat.step > 0;
  const bool wants_to_leave = heartbeat.leaving && !member.leaving;
  if (!first_step && !wants_to_leave) return;
  replicated_.has_stepped = replicated_.has_stepped || first_step;
  if (wants_to_leave) members_.mark_leaving(member);
  may_grow_ = true;
  advance();
}

/// A process that comes for a founder's rank may be its replacement, though the founder's death is
/// not known yet. A later heartbeat shows that it is not, unless the founder is leaving.
void Coordinator::refuse_rivals(Member& initial_member) {
  if (initial_member.rivals.empty()) return;
  for (const MemberId id : std::exchange(initial_member.rivals, {})) {
    if (!members_.spares().contains(id)) continue;
    dismiss(id, End::refusal(rank_is_taken(initial_member.hello.rank.value())));
  }
}

void Coordinator::handle(Member& member, const Declaration& declaration) {
  members_.remember_states(member, declaration.states);
  if (!conforms(member, declaration)) return advance();
  member.model_coords = declaration.model_coords;
}

void Coordinator::handle(Member& member, Report& report) {
  const bool has_finished = report.activity == Activity::finished;
  const bool is_due = member.participant ? report.generation == view_.generation || has_finished
                                         : member.offered_at && !report.progress;
  if (!report.has_same_states || !member.states) {
    members_.remember_states(member, report.declaration.states);
  }
  if (member.report || !is_due) {
    exclude(member.id(), Cause::link, "it reported out of turn");
  } else if (!expand(report, *member.states)) {
    exclude(member.id(), Cause::link, "it holds something that lies outside its state");
  } else if (conforms(member, report.declaration)) {
    const bool halts = report.progress && !has_finished;
    std::optional<Fault> fault = report.fault;
    if (fault && fault->cause == Cause::timeout && fault->member != MemberId::none) {
      // Whom it has waited for may have been waiting too.
      fault = {Cause::timeout, fault->generation, MemberId::none, -1,
               fmt::format("on {}, {}", member.name(), fault->evidence)};
    }
    if (report.progress) member.step = report.progress->committed.step;
    note_step(member.step);
    member.stall = std::move(report.stall);
    member.stall_heard = now_;
    if (report.progress && report.progress->committed.step > 0) replicated_.has_stepped = true;
    if (halts) hear_complaints(member, report);
    members_.file(member, std::move(report));
    may_grow_ = true;
    if (halts && fault) {
      // Deaths reach the coordinator at first hand. Reports only repeat them.
      if (!ending_.fault || fault->cause == Cause::timeout) interrupt(*fault);
    }
    // Its program has caught what a body threw, and has left the others waiting in that step.
    if (has_finished && fault && fault->cause == Cause::application &&
        fault->generation == view_.generation && !members_.all_finished()) {
      interrupt(*fault);
    }
    if (halts && phase_ == Phase::running) enter(Phase::collecting);
  }
  advance();
}

void Coordinator::hear_complaints(const Member& member, const Report& report) {
  const bool is_lost = report.fault && report.fault->cause == Cause::link;
  for (const MemberId id : report.unreachable) {
    const Member* other = members_.find(id);
    if (other == nullptr || other == &member || !other->participant) continue;
    links_.suspect(member.id(), id);
    if (!is_lost) continue;
    // The outage that has cost it the link may have held this report up, too.
    const Time lost_at = phase_ == Phase::collecting ? phase_began_ : now_;
    links_.strike(member.id(), id, view_.generation, furthest_step_, lost_at,
                  policy().heartbeat_timeout);
    ending_.lost_link = true;
  }
}

void Coordinator::handle(Member& member, ProbeReply& findings) {
  std::erase_if(findings.unreachable, [&](MemberId id) {
    const Member* other = members_.find(id);
    return other == nullptr || other == &member || !other->participant;
  });
  links_.learn(member.id(), findings);
  advance();
}

void Coordinator::handle(Member& /*member*/, const Resumed& resumed) {
  if (resumed.generation != view_.generation) return;
  view_before_repair_.reset();
  if (!incident_) return;
  note(false, fmt::format("{} in {}: {}; generation {} goes on after step {}",
                          incident_->faulty ? "recovered" : "regrouped",
                          format_duration(now_ - incident_->began), incident_->summary,
                          view_.generation, resumed.step));
  incident_->summary.clear();
  if (phase_ != Phase::running) return;
  if (incident_->faulty) {
    ++counters_.recoveries;
    counters_.recovery_time += now_ - incident_->began;
  }
  incident_.reset();
}

void Coordinator::handle(Member& member, const Saved& /*saved*/) {
  members_.mark_saved(member);
  advance();
}

void Coordinator::handle(Member& member, const Claim& claim) {
  std::vector<CoordinatorState::Grant>& grants = replicated_.grants;
  const auto found = std::find_if(
      grants.begin(), grants.end(),
      [&](const CoordinatorState::Grant& grant) { return grant.injection == claim.injection; });
  const bool granted = found == grants.end() || found->member == member.id();
  if (found == grants.end()) grants.push_back({claim.injection, member.id()});
  replicate();  // First, as the injection may kill this very process.
  send(member.id(), Answer{granted});
}

void Coordinator::handle(Member& /*member*/, const PeerDied& death) {
  lose(death.member, "its process ended", now_);
}

void Coordinator::handle(Member& member, const BadDevice& /*bad*/) { members_.bar_device(member); }

void Coordinator::handle(Member& member, const StopRequest& request) {
  if (!stop_request_.empty() || !member.participant) return;
  stop_request_ = fmt::format("{} has stopped the job: {}", member.name(), request.reason);
}

void Coordinator::handle(Member& /*member*/, const End& end) { finish(end); }

void Coordinator::handle(Member& /*member*/, StartUpLog& log) {
  start_up_log_.entries.merge(log.entries);
}

void Coordinator::replicate() {
  replicated_.last_id = members_.last_id();
  replicated_.spares =
      static_cast<int>(members_.spares().size()) + (now_ < spares_due_by_ ? spares_due_ : 0);
  if (replicated_ == last_replicated_) return;
  ++replicated_.revision;
  last_replicated_ = replicated_;
  for (const auto& [id, member] : members_) send(id, replicated_);
}

}  // namespace regroup::protocol
