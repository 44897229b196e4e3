#include "recovery/control/peer_monitor.hpp"

#include <algorithm>
#include <system_error>

namespace regroup {
namespace {

using namespace protocol;

/// A member may wait for all the others, but need not knock at every door to find a broken link.
constexpr std::size_t most_links_watched = 64;

}  // namespace

PeerMonitor::PeerMonitor(EventLoop& loop, FaultLatch& latch, const Policy& policy,
                         std::function<void(MemberMessage)> tell)
    : loop_(loop),
      latch_(latch),
      timeout_(policy.heartbeat_timeout),
      probe_timeout_(policy.redial_time()),
      tell_(std::move(tell)) {}

void PeerMonitor::adopt(const View& view, MemberId self) {
  view_ = view;
  self_ = self;
  awaited_since_.clear();
  liveness_locks_.clear();
  neighbour_.reset();
  if (const auto index = view.index_of(self)) watch_neighbour(*index);
}

/// The members of a machine watch each other in a ring. In a job on one machine, the coordinator
/// sees them all.
void PeerMonitor::watch_neighbour(int self) {
  const int count = view_.participants();
  const Peer* next = nullptr;
  bool spans_machines = false;
  for (int step = 1; step < count; ++step) {
    const Peer& peer = view_.peer((self + step) % count);
    const bool is_local = peer.is_neighbour_of(view_.peer(self));
    if (is_local && next == nullptr) next = &peer;
    spans_machines = spans_machines || !is_local;
  }
  if (next == nullptr || (is_on_loopback(view_.peer(self).endpoint) && !spans_machines)) return;
  try {
    if (std::optional<LivenessLockView> liveness_lock =
            LivenessLockView::open(next->liveness_lock)) {
      neighbour_ = std::make_unique<LivenessWatch>(
          std::move(*liveness_lock), [this, id = next->member] { tell_(PeerDied{id}); });
    }
  } catch (const std::system_error&) {
    return;  // Out of descriptors. Its connection will still close.
  }
}

void PeerMonitor::watch(const Heartbeat& heartbeat, bool alone, Time now) {
  std::map<MemberId, Time> since;
  for (const MemberId id : heartbeat.awaited) {
    if (since.size() == most_links_watched) break;
    const Time began = awaited_since_.try_emplace(id, now).first->second;
    const bool is_long = now > began + timeout_;
    since[id] = is_long ? now : began;
    if (is_long) check_link(id);
  }
  awaited_since_ = std::move(since);
  if (!alone) return;
  if (heartbeat.leaving) {
    latch_.raise({Cause::membership, view_.generation, MemberId::none, -1, "asked to leave"});
  }
  // Unless an operation is stuck, a neighbour that is gone may simply have finished.
  if (!heartbeat.awaited.empty()) check_liveness_locks();
}

/// Each knock is a new connection, so the end of an outage is noticed at once.
void PeerMonitor::probe(const Address& endpoint, int tries, Probed done, bool is_first) {
  using ProbeResult = EventLoop::ProbeResult;
  loop_.probe(endpoint, probe_timeout_,
              [=, this, done = std::move(done)](ProbeResult probe_result) {
                if (probe_result == ProbeResult::answered) return done(true, !is_first);
                if (probe_result == ProbeResult::absent || tries == 1) return done(false, false);
                loop_.after(probe_result == ProbeResult::refused ? probe_timeout_ : Duration(),
                            [=, this] { probe(endpoint, tries - 1, done, false); });
              });
}

/// Lost packets would otherwise stall the job until the operation's deadline.
void PeerMonitor::check_link(MemberId id) {
  const std::optional<int> index = view_.index_of(id);
  if (!index || view_.peer(*index).endpoint.empty()) return;
  const Fault fault{Cause::link, view_.generation, id, *index < view_.world() ? *index : -1,
                    "its host does not answer a member that waits for it"};
  probe(parse_address(view_.peer(*index).endpoint), probes_, [this, fault](bool is_reached, bool) {
    if (!is_reached && awaited_since_.contains(fault.member)) latch_.raise(fault);
  });
}

void PeerMonitor::check_liveness_locks() {
  liveness_locks_.resize(view_.ranks.size());
  for (Rank rank = 0; rank < view_.world() && !latch_.tripped(); ++rank) {
    const Peer& peer = view_.ranks[rank].peer;
    std::optional<LivenessLockView>& liveness_lock = liveness_locks_[rank];
    try {
      if (!liveness_lock && !LivenessLockView::is_on_this_machine(peer.liveness_lock)) continue;
      if (!liveness_lock) liveness_lock = LivenessLockView::open(peer.liveness_lock);
    } catch (const std::system_error&) {
      continue;  // Out of descriptors. The operation's deadline still ends the wait.
    }
    if (!liveness_lock || liveness_lock->cut()) {
      latch_.raise({Cause::died, view_.generation, peer.member, rank, "its process ended"});
    }
  }
}

void PeerMonitor::survey(const ProbeRequest& survey) {
  struct Tally {
    int open = 0;
    ProbeReply findings;
  };
  const auto tally = std::make_shared<Tally>();
  const std::vector<MemberId>& named = survey.members;
  for (int index = 0; index < view_.participants(); ++index) {
    const Peer& peer = view_.peer(index);
    const bool is_named = named.empty() || std::count(named.begin(), named.end(), peer.member) != 0;
    if (!is_named || peer.member == self_ || peer.endpoint.empty()) continue;
    ++tally->open;
    probe(parse_address(peer.endpoint), probes_,
          [this, tally, id = peer.member](bool is_reached, bool was_slow) {
            if (!is_reached) tally->findings.unreachable.push_back(id);
            tally->findings.was_slow = tally->findings.was_slow || was_slow;
            if (--tally->open == 0) tell_(tally->findings);
          });
  }
  if (tally->open == 0) tell_(ProbeReply{});
}

void PeerMonitor::expel(const Kill& expel) {
  if (LivenessLockView::kill_owner(expel.liveness_lock)) tell_(PeerDied{expel.member});
}

}  // namespace regroup
