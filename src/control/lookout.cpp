#include "control/lookout.hpp"

#include <algorithm>
#include <system_error>

namespace regroup {
namespace {

using namespace protocol;

/// A member may wait for all the others, but need not knock at every door to find a broken link.
constexpr std::size_t most_links_watched = 64;

}  // namespace

Lookout::Lookout(EventLoop& loop, FaultLatch& latch, const Policy& policy,
                 std::function<void(Request)> tell)
    : loop_(loop),
      latch_(latch),
      timeout_(policy.heartbeat_timeout),
      knock_time_(policy.redial_time()),
      tell_(std::move(tell)) {}

void Lookout::adopt(const View& view, MemberId self) {
  view_ = view;
  self_ = self;
  awaited_since_.clear();
  lifelines_.clear();
  neighbour_.reset();
  if (const auto index = view.index_of(self)) watch_neighbour(*index);
}

/// The members of a machine watch each other in a ring. In a job on one machine, the coordinator
/// sees them all.
void Lookout::watch_neighbour(int self) {
  const int count = view_.participants();
  const Peer* next = nullptr;
  bool spans_machines = false;
  for (int step = 1; step < count; ++step) {
    const Peer& peer = view_.peer((self + step) % count);
    const bool is_local = peer.is_neighbour_of(view_.peer(self));
    if (is_local && next == nullptr) next = &peer;
    spans_machines = spans_machines || !is_local;
  }
  if (next == nullptr || (is_on_loopback(view_.peer(self).door) && !spans_machines)) return;
  try {
    if (std::optional<LifelineView> lifeline = LifelineView::open(next->lifeline)) {
      neighbour_ = std::make_unique<LifelineWatch>(
          std::move(*lifeline), [this, id = next->member] { tell_(Obituary{id}); });
    }
  } catch (const std::system_error&) {
    return;  // Out of descriptors. Its connection will still close.
  }
}

void Lookout::watch(const Heartbeat& heartbeat, bool alone, Time now) {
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
  if (!heartbeat.awaited.empty()) check_lifelines();
}

/// Each knock is a new connection, so the end of an outage is noticed at once.
void Lookout::probe(const Address& door, int tries, Probed done, bool is_first) {
  using Knock = EventLoop::Knock;
  loop_.knock(door, knock_time_, [=, this, done = std::move(done)](Knock knock) {
    if (knock == Knock::answered) return done(true, !is_first);
    if (knock == Knock::absent || tries == 1) return done(false, false);
    loop_.after(knock == Knock::refused ? knock_time_ : Duration(),
                [=, this] { probe(door, tries - 1, done, false); });
  });
}

/// Lost packets would otherwise stall the job until the operation's deadline.
void Lookout::check_link(MemberId id) {
  const std::optional<int> index = view_.index_of(id);
  if (!index || view_.peer(*index).door.empty()) return;
  const Fault fault{Cause::link, view_.generation, id, *index < view_.world() ? *index : -1,
                    "its host does not answer a member that waits for it"};
  probe(parse_address(view_.peer(*index).door), knocks_, [this, fault](bool is_reached, bool) {
    if (!is_reached && awaited_since_.contains(fault.member)) latch_.raise(fault);
  });
}

void Lookout::check_lifelines() {
  lifelines_.resize(view_.ranks.size());
  for (Rank rank = 0; rank < view_.world() && !latch_.tripped(); ++rank) {
    const Peer& peer = view_.ranks[rank].peer;
    std::optional<LifelineView>& lifeline = lifelines_[rank];
    try {
      if (!lifeline && !LifelineView::is_on_this_machine(peer.lifeline)) continue;
      if (!lifeline) lifeline = LifelineView::open(peer.lifeline);
    } catch (const std::system_error&) {
      continue;  // Out of descriptors. The operation's deadline still ends the wait.
    }
    if (!lifeline || lifeline->cut()) {
      latch_.raise({Cause::died, view_.generation, peer.member, rank, "its process ended"});
    }
  }
}

void Lookout::survey(const Survey& survey) {
  struct Tally {
    int open = 0;
    Findings findings;
  };
  const auto tally = std::make_shared<Tally>();
  const std::vector<MemberId>& named = survey.members;
  for (int index = 0; index < view_.participants(); ++index) {
    const Peer& peer = view_.peer(index);
    const bool is_named = named.empty() || std::count(named.begin(), named.end(), peer.member) != 0;
    if (!is_named || peer.member == self_ || peer.door.empty()) continue;
    ++tally->open;
    probe(parse_address(peer.door), knocks_,
          [this, tally, id = peer.member](bool is_reached, bool was_slow) {
            if (!is_reached) tally->findings.unreachable.push_back(id);
            tally->findings.was_slow = tally->findings.was_slow || was_slow;
            if (--tally->open == 0) tell_(tally->findings);
          });
  }
  if (tally->open == 0) tell_(Findings{});
}

void Lookout::expel(const Expel& expel) {
  if (LifelineView::kill_owner(expel.lifeline)) tell_(Obituary{expel.member});
}

}  // namespace regroup
