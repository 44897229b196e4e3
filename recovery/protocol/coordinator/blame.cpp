// How the coordinator finds who hangs, and who is steadily late.

#include <fmt/core.h>

#include <algorithm>

#include "recovery/protocol/coordinator/coordinator.hpp"
#include "src/base/units.hpp"
#include "src/mesh/group_rule.hpp"

namespace regroup::protocol {
namespace {

/// For the stack of a hung member.
constexpr Duration dump_timeout = std::chrono::seconds(3);
constexpr std::size_t most_sides_shown = 8;

}  // namespace

// Hangs.

void Coordinator::hear_doings(Member& member, Heartbeat& heartbeat) {
  member.step = heartbeat.step;
  note_step(member.step);
  member.asks_to_leave = heartbeat.leaving;
  member.is_stuck = heartbeat.is_stuck;
  if (std::exchange(member.saved_bytes, heartbeat.saved_bytes) != heartbeat.saved_bytes) {
    member.wrote_at = now_;
  }
  member.long_phase = std::move(heartbeat.long_phase);
  member.extended_deadline = now_ + heartbeat.extension;
  if (!member.participant) return;
  extended_deadline_ = std::max(extended_deadline_, member.extended_deadline);
  if (member.report || heartbeat.generation != view_.generation) return;
  member.stall = std::move(heartbeat.stall);
  member.stall_heard = now_;
  for (const StepTiming& lap : heartbeat.timings) record_timing(member, lap);
}

WaitGraph Coordinator::wait_graph() const {
  std::vector<WaitGraph::Node> nodes;
  for (const auto& [id, member] : members_) {
    if (!member.participant) continue;
    nodes.push_back({id, member.rank >= 0 ? fmt::format("rank {}", member.rank) : member.name(),
                     &member.stall, now_ - member.stall_heard, !member.report});
  }
  return WaitGraph(std::move(nodes));
}

/// A member has the operation timeout to join a recovery, from when somebody began to wait for it.
/// So one that merely computes while another hangs is not evicted with it.
void Coordinator::seek_hung_members() {
  const Policy& limits = policy();
  const WaitGraph graph = ending_.timeout_reported ? wait_graph() : WaitGraph({});
  for (auto& [id, member] : members_) {
    if (!member.participant || member.report || member.dump_requested_at) continue;
    const std::optional<Duration> awaited =
        ending_.timeout_reported ? graph.longest_wait_for(id) : std::nullopt;
    Time deadline = phase_began_ + limits.op_timeout;
    if (ending_.timeout_reported) {
      if (awaited) deadline = std::min(deadline, now_ - *awaited + limits.op_timeout);
      deadline = std::max(deadline, *ending_.timeout_reported + limits.heartbeat_timeout);
    }
    if (now_ <= deadline || now_ < member.extended_deadline) continue;
    if (ending_.timeout_reported && !graph.is_root(id)) continue;

    member.charge =
        awaited ? graph.describe_waits_for(id) : "it is alive, but has not joined the recovery";
    if (!member.long_phase.empty()) {
      member.charge += fmt::format("; its long phase {} is overdue", quote(member.long_phase));
    }
    member.dump_requested_at = now_;
    send(id, DumpStack{});
  }
}

/// No operation times out then, since nobody waits.
void Coordinator::seek_hang_of_all() {
  if (phase_ != Phase::running) return;
  const auto all_ranks = [&](auto holds) {
    return std::all_of(members_.begin(), members_.end(), [&](const auto& entry) {
      return entry.second.rank < 0 || holds(entry.second);
    });
  };
  const std::string why = fmt::format("every rank has been stuck in step {} for {}",
                                      furthest_step_ + 1, format_duration(policy().op_timeout));
  if (ending_.all_hung_since) {
    const bool has_stacks =
        all_ranks([](const Member& member) { return !member.dump_requested_at; });
    if (has_stacks || now_ > *ending_.all_hung_since + dump_timeout) have_all_save(why);
  } else if (members_.participants() > 0 && now_ >= extended_deadline_ &&
             all_ranks([](const Member& member) { return member.is_stuck; })) {
    ending_.all_hung_since = now_;
    for (auto& [id, member] : members_) {
      if (member.rank < 0) continue;
      record({Cause::hung, view_.generation, id, member.rank, why});
      member.dump_requested_at = now_;
      send(id, DumpStack{});
    }
  }
}

/// Another of its threads can still save, if the job needs what it holds.
void Coordinator::evict_hung(const Member& member) {
  if (phase_ == Phase::ended) return;
  if (!depends_on({member.id()})) return exclude(member.id(), Cause::hung, member.charge);
  const Fault fault{Cause::hung, view_.generation, member.id(), member.rank, member.charge};
  record(fault);
  have_all_save(to_string(fault) + "; it holds the only copy of some state");
}

bool Coordinator::ignores_dump_request(const Member& member) const {
  return !ending_.all_hung_since && member.dump_requested_at &&
         now_ > *member.dump_requested_at + dump_timeout;
}

void Coordinator::handle(Member& member, const Backtrace& backtrace) {
  if (!member.dump_requested_at) return;  // It has come back after all.
  const std::string name = member.name();
  effects_.events.emplace_back(trace::Stack{member.id(), view_.generation, backtrace.text});
  ending_.all_hung_since ? member.dump_requested_at.reset() : evict_hung(member);
  note(true, fmt::format("the stack of {}:", name));
  for (std::string_view rest = backtrace.text; !rest.empty();) {
    const std::string_view line = rest.substr(0, rest.find('\n'));
    note(true, fmt::format("  {}", line));
    rest.remove_prefix(std::min(line.size() + 1, rest.size()));
  }
  advance();
}

/// All have reported after a timeout, so nobody is left that hangs. False if the job has ended.
bool Coordinator::explain_timeout() {
  if (!ending_.timeout_reported || ending_.lost_member || std::exchange(ending_.explained, true)) {
    return true;
  }
  const WaitGraph graph = wait_graph();
  const auto fault_of = [&](MemberId id, std::string evidence) {
    return Fault{Cause::timeout, view_.generation, id, members_.find(id)->rank,
                 std::move(evidence)};
  };

  // Behind a latecomer, the waits of a program's several threads can form a cycle that would clear.
  const std::optional<MemberId> late = graph.latecomer();
  if (const std::vector<WaitGraph::Edge> cycle = graph.cycle(); !late && !cycle.empty()) {
    std::string message = fmt::format(
        "the program has a bug: {} ranks call their operations in different orders, and wait for "
        "each other",
        cycle.size());
    for (std::size_t i = 0; i < cycle.size(); ++i) {
      Fault side = fault_of(cycle[i].from, graph.describe_side(cycle[i]));
      side.group = cycle[i].wait->group;
      effects_.events.emplace_back(trace::Faulted::of(side));
      if (i < most_sides_shown) message += (i == 0 ? ": " : "; ") + side.evidence;
    }
    finish({Terminated::Reason::mismatch, std::move(message)});
    return false;
  }

  if (!ending_.fault || !is_unexplained(*ending_.fault)) return true;
  if (late) {
    ending_.fault = fault_of(*late, graph.describe_waits_for(*late));
    record(*ending_.fault);
  } else {
    count(*ending_.fault);
  }
  return true;
}

// Stragglers.

void Coordinator::record_timing(const Member& member, const StepTiming& lap) {
  const MeshShape shape = members_.shape().value_or(MeshShape{});
  if (phase_ != Phase::running || lap.generation != view_.generation || member.rank < 0 ||
      !fits(shape, view_.world())) {
    return;
  }
  for (const auto& [id, lateness] :
       stragglers_.hear(member.id(), member.rank, lap, view_.world(), shape)) {
    if (members_.find(id) == nullptr) continue;  // It has finished and gone since that step.
    const Member& late = *members_.find(id);
    if (!lateness) {
      note(false, late.name() + " has caught up");
      continue;
    }
    note(true,
         fmt::format("{} on host {} is a straggler: {:.0f}% slower than its peers, {} a step, "
                     "mostly in {}",
                     late.name(), quote(late.hello.peer.host), 100 * lateness->ratio,
                     format_duration(lateness->time), lateness->phase));
    effects_.events.emplace_back(trace::Straggled{id, late.rank, view_.generation, lap.step,
                                                  std::string(lateness->phase), lateness->time,
                                                  lateness->ratio});
  }
}

/// A straggler leaves only once a spare has built its model, so that the job neither waits nor
/// shrinks.
void Coordinator::replace_stragglers() {
  const Strategies& allowed = policy().strategies;
  if (!policy().replace_stragglers || !(allowed.recover || allowed.elastic) || ending_.yielding) {
    return;
  }
  for (const auto& [id, lateness] : stragglers_.named()) {
    Member* late = members_.find(id);
    if (late == nullptr || late->leaving || late->has_finished() || !late->model_coords) continue;
    Member* heir = nullptr;
    for (const MemberId spare_id : members_.spares()) {
      Member& spare = *members_.find(spare_id);
      const bool is_free = !spare.model_coords && !spare.offered_at && !spare.report;
      if (spare.leaving || (!is_free && spare.model_coords != late->model_coords)) continue;
      if (heir == nullptr || (!heir->report && !is_free)) heir = &spare;
    }
    if (heir == nullptr) continue;
    if (heir->report) {
      note(false, fmt::format("a spare takes over from {}, the straggler", late->name()));
      members_.mark_leaving(*late);
      return advance();
    }
    if (heir->offered_at) continue;
    Offer rank{view_.generation, members_.shape(), view_.world(), late->rank, Position{1, 0}};
    if (view_.world() < policy().world_size && late->initial_rank < policy().world_size) {
      rank.world = policy().world_size;
      rank.rank = late->initial_rank.value_or(late->rank);
    }
    send_offers({{{heir->id(), rank}}});
  }
}

}  // namespace regroup::protocol
