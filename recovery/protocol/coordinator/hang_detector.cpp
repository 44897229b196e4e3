#include "recovery/protocol/coordinator/hang_detector.hpp"

#include "src/base/units.hpp"

namespace regroup::protocol {
namespace {

/// How long a member has to answer a DumpStack.
constexpr Duration dump_timeout = std::chrono::seconds(3);
/// The message about a deadlock describes at most this many of the waits in the cycle.
constexpr std::size_t max_waits_shown = 8;

}  // namespace

void HangDetector::refresh_extensions() {
  extended_deadline_ = {};
  for (const auto& [id, member] : members_) note_extension(member);
}

WaitGraph HangDetector::wait_graph(Time now) const {
  std::vector<WaitGraph::Node> nodes;
  for (const auto& [id, member] : members_) {
    if (!member.participant) continue;
    nodes.push_back({id, member.rank >= 0 ? fmt::format("rank {}", member.rank) : member.name(),
                     &member.stall, now - member.stall_received, !member.report});
  }
  return WaitGraph(std::move(nodes));
}

void HangDetector::request_stack(Member& member, Time now) {
  member.dump_requested_at = now;
  out_.send(member.id(), DumpStack{});
}

/// A member has the operation timeout to report, counted from when somebody began to wait for it.
/// So a member that is merely computing while another one hangs is not evicted along with that one.
void HangDetector::suspect_unreported(const GenerationEnd& ending, Time began, Time now) {
  const std::optional<Time>& timeout = ending.timeout_reported;
  const WaitGraph graph = timeout ? wait_graph(now) : WaitGraph({});
  for (auto& [id, member] : members_) {
    if (!member.participant || member.report || member.dump_requested_at) continue;
    const std::optional<Duration> awaited = timeout ? graph.longest_wait_for(id) : std::nullopt;
    Time deadline = began + policy_.op_timeout;
    if (awaited) deadline = std::min(deadline, now - *awaited + policy_.op_timeout);
    if (timeout) deadline = std::max(deadline, *timeout + policy_.heartbeat_timeout);
    if (now <= deadline || now < member.extended_deadline) continue;
    if (timeout && !graph.is_root(id)) continue;

    member.hang_evidence =
        awaited ? graph.describe_waits_for(id) : "it is alive, but has not joined the recovery";
    if (!member.long_phase.empty()) {
      member.hang_evidence +=
          fmt::format("; its long phase {} is overdue", quote(member.long_phase));
    }
    request_stack(member, now);
  }
}

std::vector<MemberId> HangDetector::find_unresponsive(Time now) const {
  std::vector<MemberId> hung;
  for (const auto& [id, member] : members_) {
    const std::optional<Time>& asked = member.dump_requested_at;
    if (evicts_suspects() && asked && now > *asked + dump_timeout) hung.push_back(id);
  }
  return hung;
}

std::optional<Fault> HangDetector::find_futile_wait(const Member& waiter,
                                                    const std::vector<MemberId>& awaited,
                                                    Time now) const {
  for (const MemberId id : awaited) {
    const Member* peer = members_.find(id);
    if (peer == nullptr || !peer->has_finished()) continue;
    // The finished member's last data may be on its way, or have arrived since this heartbeat.
    if (now <= peer->stall_received + policy_.heartbeat_timeout) continue;
    return Fault{Cause::timeout, 0, id, peer->rank,
                 fmt::format("it has finished, but {} still waits for it", waiter.name())};
  }
  return std::nullopt;
}

std::optional<std::string> HangDetector::check_all_ranks(std::int64_t step, Time now) {
  std::string why = fmt::format("every rank has been stuck in step {} for {}", step,
                                format_duration(policy_.op_timeout));
  const auto owes_stack = [](const Member& m) { return m.rank >= 0 && m.dump_requested_at; };
  const auto makes_progress = [](const Member& m) { return m.rank >= 0 && !m.is_stuck; };
  if (all_hung_since_) {
    if (!members_.any(owes_stack) || now > *all_hung_since_ + dump_timeout) return why;
  } else if (members_.participants() > 0 && now >= extended_deadline_ &&
             !members_.any(makes_progress)) {
    all_hung_since_ = now;
    for (auto& [id, member] : members_) {
      if (member.rank < 0) continue;
      status_.record_fault(members_.fault_of(id, Cause::hung, why));
      request_stack(member, now);
    }
  }
  return std::nullopt;
}

std::optional<End> HangDetector::diagnose_timeout(GenerationEnd& ending, Time now) {
  if (!ending.timeout_reported || ending.lost_member ||
      std::exchange(ending.is_timeout_diagnosed, true)) {
    return std::nullopt;
  }
  // While a member is late, the waits of a program's several threads can form a cycle that would
  // clear by itself. So a cycle is a deadlock only if nobody is late.
  const WaitGraph graph = wait_graph(now);
  const std::optional<MemberId> late = graph.latecomer();
  if (const std::vector<WaitGraph::Edge> cycle = graph.cycle(); !late && !cycle.empty()) {
    std::string message = fmt::format(
        "the program has a bug: {} ranks call their operations in different orders, and wait for "
        "each other",
        cycle.size());
    for (std::size_t i = 0; i < cycle.size(); ++i) {
      Fault side = members_.fault_of(cycle[i].from, Cause::timeout, graph.describe_side(cycle[i]));
      side.group = cycle[i].wait->group;
      out_.events.emplace_back(trace::Faulted::of(side));
      if (i < max_waits_shown) message += (i == 0 ? ": " : "; ") + side.evidence;
    }
    return End{End::Reason::mismatch, std::move(message)};
  }

  if (!ending.fault || !is_undiagnosed(*ending.fault)) return std::nullopt;
  if (late) {
    ending.fault = members_.fault_of(*late, Cause::timeout, graph.describe_waits_for(*late));
    status_.record_fault(*ending.fault);
  } else {
    status_.count_fault(*ending.fault);
  }
  return std::nullopt;
}

}  // namespace regroup::protocol
