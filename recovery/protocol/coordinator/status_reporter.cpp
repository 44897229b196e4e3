#include "recovery/protocol/coordinator/status_reporter.hpp"

#include <algorithm>

#include "recovery/protocol/planner/host_loss_risk.hpp"
#include "src/base/units.hpp"
#include "src/mesh/group_rule.hpp"

namespace regroup::protocol {
namespace {

/// The name that trace::Decided has for this kind of decision.
const char* strategy_of(const Decision& decision, const View& last) {
  const View& next = decision.view;
  if (decision.saves()) return "last gasp";
  if (decision.action == Decision::Action::close) return "close";
  if (decision.rolls_back()) return "roll back";
  if (next.world() != last.world()) return next.world() < last.world() ? "shrink" : "grow";
  for (Rank rank = 0; rank < next.world(); ++rank) {
    if (next.peer(rank).member != last.peer(rank).member) return "replace";
  }
  return decision.fault.cause == Cause::membership ? "regroup" : "repair";
}

}  // namespace

void StatusReporter::record_fault(const Fault& fault) {
  out_.warn("{}", to_string(fault));
  out_.events.emplace_back(trace::Faulted::of(fault));
  if (!is_undiagnosed(fault)) count_fault(fault);
}

void StatusReporter::count_fault(const Fault& fault) {
  ++counters_.faults[std::string(to_string(fault.cause))];
  counters_.last_fault = to_string(fault);
}

void StatusReporter::record_verdict(const Verdict& verdict, const Member* culprit) {
  const char* name = Verdict::names.at(static_cast<std::size_t>(verdict.kind));
  ++counters_.verdicts[name];
  out_.warn("step {}: {}{}: {}", verdict.step, name,
            culprit != nullptr ? " on " + culprit->name() : "", verdict.evidence);
  out_.events.emplace_back(trace::Judged{name, members_.view().generation, verdict.step,
                                         verdict.culprit, culprit != nullptr ? culprit->rank : -1,
                                         verdict.evidence});
}

void StatusReporter::log_stack(const std::string& member_name, std::string_view stack) {
  out_.warn("the stack of {}:", member_name);
  while (!stack.empty()) {
    const std::string_view line = stack.substr(0, stack.find('\n'));
    out_.warn("  {}", line);
    stack.remove_prefix(std::min(line.size() + 1, stack.size()));
  }
}

void StatusReporter::record_decision(const Plan& plan) {
  const Decision& decision = plan.decision;
  std::string summary = plan.summary;
  if (decision.rolls_back()) summary += " and rolled back, as " + decision.reload->why;
  out_.events.emplace_back(trace::Decided{decision.view.generation, decision.position.step,
                                          decision.view.world(),
                                          strategy_of(decision, members_.view()), summary});
  std::string& so_far = incident_.value().summary;
  so_far = decision.saves() || so_far.empty() ? summary : so_far + ", then " + summary;
  stragglers_.adopt(decision.view);
}

void StatusReporter::record_pause() {
  if (incident_) out_.info("paused after step {}", members_.position().step);
  incident_.reset();
}

void StatusReporter::record_resumed(std::int64_t step, Phase phase, Time now) {
  if (!incident_) return;
  out_.info("{} in {}: {}; generation {} goes on after step {}",
            incident_->has_fault ? "recovered" : "regrouped",
            format_duration(now - incident_->began), incident_->summary, members_.view().generation,
            step);
  incident_->summary.clear();
  if (phase != Phase::running) return;
  if (incident_->has_fault) {
    ++counters_.recoveries;
    counters_.recovery_time += now - incident_->began;
  }
  incident_.reset();
}

void StatusReporter::record_timing(const Member& member, const StepTiming& timing) {
  const View& view = members_.view();
  const MeshShape shape = members_.shape().value_or(MeshShape{});
  if (timing.generation != view.generation || member.rank < 0 || !fits(shape, view.world())) return;
  for (const auto& [id, lateness] :
       stragglers_.add(member.id(), member.rank, timing, view.world(), shape)) {
    if (!members_.contains(id)) continue;  // The member has finished and left since that step.
    const Member& late = members_.at(id);
    if (!lateness) {
      out_.info("{} has caught up", late.name());
      continue;
    }
    out_.warn(
        "{} on host {} is a straggler: {:.0f}% slower than its peers, {} a step, mostly in {}",
        late.name(), quote(late.hello.peer.host), 100 * lateness->ratio,
        format_duration(lateness->time), lateness->phase);
    out_.events.emplace_back(trace::Straggled{id, late.rank, view.generation, timing.step,
                                              std::string(lateness->phase), lateness->time,
                                              lateness->ratio});
  }
}

const char* StatusReporter::job_state(Phase phase, const GenerationEnd& ending) const {
  if (phase == Phase::gathering) return "gathering";
  if (phase == Phase::saving) return "saving";
  if (phase == Phase::ended) return "ended";
  if (ending.awaits_replacement) return "waiting";
  if (incident_) return "recovering";
  return phase == Phase::running ? "training" : "paused";
}

const char* StatusReporter::member_state(const Member& member) const {
  if (member.has_finished()) return "finished";
  if (member.leaving) return "leaving";
  if (member.participant) return incident_ ? "recovering" : "training";
  return member.offered_at || member.rank >= 0 ? "joining" : "spare";
}

trace::Status StatusReporter::status(Phase phase, const GenerationEnd& ending, Time now) const {
  View view = members_.view();
  view.shape = members_.shape().value_or(view.shape);
  trace::Status status = counters_;
  status.state = job_state(phase, ending);
  status.generation = view.generation;
  status.world = view.world();
  status.wanted_world = policy_.world_size;
  status.spares = static_cast<int>(members_.spares().size());
  for (const auto& [id, member] : members_) {
    trace::Status::Member& row = status.members.emplace_back(trace::Status::Member{
        id, member.rank, member_state(member), member.hello.peer.host, member.hello.device,
        member.hello.pid, member.step, now - member.last_heard, member.long_phase});
    if (member.participant) status.step = std::max(status.step, member.step);
    status.checkpoint_step = std::max(status.checkpoint_step, member.checkpoint_step);
    if (const auto late = stragglers_.named().find(id); late != stragglers_.named().end()) {
      row.late = late->second.time;
      row.late_in = late->second.phase;
    }
  }

  const MeshShape& shape = view.shape;
  if (view.world() == 0 || !fits(shape, view.world())) return status;
  status.mesh = {{"tp", shape.tp},
                 {"cp", shape.cp},
                 {"ep", shape.ep},
                 {"dp", view.mesh().dp()},
                 {"pp", shape.pp}};
  if (const std::vector<StateDeclaration> states = members_.states(); !states.empty()) {
    // Until a recovery or a resize is over, nobody knows which copies are whole.
    const bool is_moving = incident_ && (incident_->has_fault || !incident_->summary.empty());
    const Tolerance left = is_moving ? Tolerance{} : tolerance(view, states, policy_.replicas);
    status.member_losses = left.members;
    status.host_losses = left.hosts;
  }
  return status;
}

}  // namespace regroup::protocol
