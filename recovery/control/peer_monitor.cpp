#include "recovery/control/peer_monitor.hpp"

#include <algorithm>
#include <system_error>

namespace regroup {
namespace {

using namespace protocol;

/// A member may be waiting for all the others, but need not probe them all to find a broken link.
constexpr std::size_t max_links_watched = 64;

}  // namespace

PeerMonitor::PeerMonitor(EventLoop& loop, FaultLatch& latch, const Policy& policy,
                         std::function<void(MemberMessage)> send)
    : loop_(loop),
      latch_(latch),
      timeout_(policy.heartbeat_timeout),
      probe_timeout_(policy.redial_time()),
      send_(std::move(send)) {}

void PeerMonitor::adopt(const View& view, MemberId self) {
  view_ = view;
  self_ = self;
  awaited_since_.clear();
  liveness_locks_.clear();
  local_peer_watch_.reset();
  if (const auto index = view.index_of(self)) watch_local_peer(*index);
}

/// The members on one machine watch each other's liveness locks in a ring. A job on a single
/// machine needs no ring, because its coordinator watches every lock.
void PeerMonitor::watch_local_peer(int self) {
  const int count = view_.participants();
  const Peer* next = nullptr;
  bool spans_machines = false;
  for (int step = 1; step < count; ++step) {
    const Peer& peer = view_.peer((self + step) % count);
    const bool is_local = peer.shares_machine_with(view_.peer(self));
    if (is_local && next == nullptr) next = &peer;
    spans_machines = spans_machines || !is_local;
  }
  if (next == nullptr || (is_on_loopback(view_.peer(self).endpoint) && !spans_machines)) return;
  try {
    if (std::optional<LivenessLockView> liveness_lock =
            LivenessLockView::open(next->liveness_lock)) {
      local_peer_watch_ = std::make_unique<LivenessWatch>(
          std::move(*liveness_lock), [this, id = next->member] { send_(PeerDied{id}); });
    }
  } catch (const std::system_error&) {
    return;  // Out of descriptors. The coordinator will still see the peer's connection close.
  }
}

void PeerMonitor::watch(const Heartbeat& heartbeat, bool has_given_up, Time now) {
  std::map<MemberId, Time> since;
  for (const MemberId id : heartbeat.awaited) {
    if (since.size() == max_links_watched) break;
    const Time began = awaited_since_.try_emplace(id, now).first->second;
    const bool is_long = now > began + timeout_;
    since[id] = is_long ? now : began;
    if (is_long) check_link(id);
  }
  awaited_since_ = std::move(since);
  if (!has_given_up) return;
  if (heartbeat.leaving) {
    latch_.raise({Cause::membership, view_.generation, MemberId::none, -1, "asked to leave"});
  }
  // Look only if an operation is stuck, because a local peer that is gone may simply have finished.
  if (!heartbeat.awaited.empty()) check_liveness_locks();
}

/// Each try is a new connection, so that TCP's back-off does not hide the end of an outage.
void PeerMonitor::probe(const Address& endpoint, int tries, Probed done, bool is_first) {
  using ProbeResult = EventLoop::ProbeResult;
  loop_.probe(endpoint, probe_timeout_, [=, this, done = std::move(done)](ProbeResult result) {
    if (result == ProbeResult::answered) return done(true, !is_first);
    if (result == ProbeResult::absent || tries == 1) return done(false, false);
    loop_.after(result == ProbeResult::refused ? probe_timeout_ : Duration(),
                [=, this] { probe(endpoint, tries - 1, done, false); });
  });
}

/// Trips the latch if an awaited peer's host cannot be reached. Lost packets would otherwise stall
/// the job until the operation's deadline.
void PeerMonitor::check_link(MemberId id) {
  const std::optional<int> index = view_.index_of(id);
  if (!index || view_.peer(*index).endpoint.empty()) return;
  const Fault fault{Cause::link, view_.generation, id, view_.rank_at(*index),
                    "its host does not answer a member that waits for it"};
  probe(parse_address(view_.peer(*index).endpoint), probe_tries_,
        [this, fault](bool is_reached, bool) {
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
    if (!liveness_lock || liveness_lock->is_released()) {
      latch_.raise({Cause::died, view_.generation, peer.member, rank, "its process ended"});
    }
  }
}

void PeerMonitor::probe_peers(const ProbeRequest& request) {
  struct Pending {
    int open = 0;
    ProbeReply reply;
  };
  const auto pending = std::make_shared<Pending>();
  const std::vector<MemberId>& named = request.members;
  for (int index = 0; index < view_.participants(); ++index) {
    const Peer& peer = view_.peer(index);
    const bool is_named = named.empty() || std::ranges::count(named, peer.member) != 0;
    if (!is_named || peer.member == self_ || peer.endpoint.empty()) continue;
    ++pending->open;
    probe(parse_address(peer.endpoint), probe_tries_,
          [this, pending, id = peer.member](bool is_reached, bool was_slow) {
            if (!is_reached) pending->reply.unreachable.push_back(id);
            pending->reply.was_slow = pending->reply.was_slow || was_slow;
            if (--pending->open == 0) send_(pending->reply);
          });
  }
  if (pending->open == 0) send_(ProbeReply{});
}

void PeerMonitor::kill(const Kill& request) {
  if (LivenessLockView::kill_owner(request.liveness_lock)) send_(PeerDied{request.member});
}

}  // namespace regroup
