// What the coordinator tells onlookers, and the run folder's journal.

#include <algorithm>

#include "recovery/protocol/coordinator/coordinator.hpp"
#include "recovery/protocol/planner/host_loss_risk.hpp"
#include "src/mesh/group_rule.hpp"

namespace regroup::protocol {

void Coordinator::record(const Fault& fault) {
  note(true, to_string(fault));
  effects_.events.emplace_back(trace::Faulted::of(fault));
  if (!is_unexplained(fault)) count(fault);
}

void Coordinator::count(const Fault& fault) {
  ++counters_.faults[std::string(to_string(fault.cause))];
  counters_.last_fault = to_string(fault);
}

void Coordinator::record_arrival(const Member& member) {
  const Hello& hello = member.hello;
  effects_.events.emplace_back(
      trace::Joined{replicated_.launch, member.id(), hello.peer.host, hello.device, hello.pid});
}

const char* Coordinator::state() const {
  switch (phase_) {
    case Phase::gathering: return "gathering";
    case Phase::convening: return "recovering";
    case Phase::saving: return "saving";
    case Phase::ended: return "ended";
    case Phase::running:
    case Phase::collecting: break;
  }
  if (ending_.waiting) return "waiting";
  if (incident_) return "recovering";
  return phase_ == Phase::running ? "training" : "paused";
}

const char* Coordinator::state_of(const Member& member) const {
  if (member.has_finished()) return "finished";
  if (member.leaving) return "leaving";
  if (member.participant) return incident_ ? "recovering" : "training";
  return member.offered_at || member.rank >= 0 ? "joining" : "spare";
}

trace::Status Coordinator::status(Time now) const {
  trace::Status status = counters_;
  status.state = state();
  status.generation = view_.generation;
  status.world = view_.world();
  status.wanted_world = policy_ ? policy_->world_size : 0;
  status.spares = static_cast<int>(members_.spares().size());
  for (const auto& [id, member] : members_) {
    trace::Status::Member& row = status.members.emplace_back(trace::Status::Member{
        id, member.rank, state_of(member), member.hello.peer.host, member.hello.device,
        member.hello.pid, member.step, now - member.last_heard, member.long_phase});
    if (member.participant) status.step = std::max(status.step, member.step);
    if (const auto late = stragglers_.named().find(id); late != stragglers_.named().end()) {
      row.late = late->second.time;
      row.late_in = late->second.phase;
    }
  }

  View view = view_;
  view.shape = members_.shape().value_or(view_.shape);
  if (view.world() == 0 || !fits(view.shape, view.world())) return status;
  const MeshShape& shape = view.shape;
  status.mesh = {{"tp", shape.tp},
                 {"cp", shape.cp},
                 {"ep", shape.ep},
                 {"dp", view.mesh().dp()},
                 {"pp", shape.pp}};
  if (const std::vector<StateDeclaration> states = members_.states(); !states.empty()) {
    // Until a recovery is over, nobody knows which copies are whole.
    const Tolerance left =
        incident_ && incident_->faulty ? Tolerance{} : tolerance(view, states, policy().replicas);
    status.member_losses = left.members;
    status.host_losses = left.hosts;
  }
  return status;
}

}  // namespace regroup::protocol
