#include "tests/sim/process.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "tests/support/protocol_samples.hpp"

namespace regroup::sim {

using namespace protocol;

// Life and death.

void Process::start_as_launcher() {
  role_.emplace();
  if (world.lease_store) role_->leader()->seek_lease_store();
  after(1ms, [this] { tick(); });
}

void Process::start_as_member(std::optional<Rank> rank, const Process* coordinator) {
  is_initial_member_ = rank.has_value();
  const std::string machine = std::to_string(host);
  const Hello hello{
      rank, world.policy, {MemberId::none, machine, {}, machine + ' ' + endpoint(), endpoint()}};
  follower_.emplace(hello,
                    coordinator != nullptr ? std::optional(coordinator->endpoint()) : std::nullopt,
                    world.policy.join_timeout, world.now());
  trainer.emplace(*this);
  after(world.up_to(5ms), [this] { tick(); });
}

void Process::crash() {
  if (!alive_) return;
  world.trace(*this, "CRASHES");
  world.lose_unsent(*this);
  die();
  notify_local_peer();
  world.checker.check_copies();
}

/// The next member on the same machine watches this one's liveness lock, and reports its death.
void Process::notify_local_peer() {
  const auto& all = world.processes();
  for (std::size_t step = 1; step < all.size() && member() != MemberId::none; ++step) {
    Process& other = *all[(index + step) % all.size()];
    if (other.host != host || !other.follower_ || !other.follower_->admitted()) continue;
    if (!world.local_peers_can_kill || !world.connected(*this, other)) return;
    return other.after(world.up_to(2ms), [&other, id = member()] { other.send(PeerDied{id}); });
  }
}

void Process::exit() {
  disconnect();
  after(world.up_to(30ms), [this] { die(); });
}

void Process::die() {
  alive_ = false;
  dial({});
  step_down();
  world.wake_channels();
}

void Process::pause(Duration time) {
  world.trace(*this, fmt::format("PAUSES for {} ms", time / 1ms));
  paused_until_ = std::max(paused_until_, world.now() + time);
  world.after(time, [this] { world.wake_channels(); });
}

void Process::command(const Command& command) {
  after(1ns, [this, command] {
    if (role_) role_->command(command, world.now());
  });
}

void Process::after(Duration delay, World::Event event) {
  world.after(delay, [this, event = std::move(event)] {
    paused() ? after(paused_until_ - world.now(), event) : run(event);
  });
}

void Process::send_to(Process& peer, World::Event arrival, World::Traffic traffic) {
  world.send(
      *this, peer, [&peer, arrival = std::move(arrival)] { peer.run(arrival); }, traffic);
}

void Process::run(const World::Event& event) {
  if (alive_) event();
  if (alive_ && follower_) apply_follower_effects();
  if (alive_ && role_) apply_coordinator_effects();
}

void Process::tick() {
  after(world.policy.heartbeat_interval(), [this] { tick(); });
  if (role_) role_->tick(world.now());
  if (world.lease_store && world.lease_store->up && reaches_lease_store) {
    role_ ? serve_lease_store() : consult_lease_store();
  } else if (proposal_ && !world.lease_store.value().epoch && world.one_in(8)) {
    proposal_.reset();  // The folder has not answered in time, so the job forms without it.
    role_.value().leader()->commit_epoch(std::nullopt, world.now());
  }
  if (follower_) follower_->tick(trainer.value().heartbeat(), world.now());
}

// As a member.

void Process::apply_follower_effects() {
  for (auto effects = follower_.value().effects(); !effects.empty();
       effects = follower_->effects()) {
    for (Follower::Effect& effect : effects) {
      if (!alive_) return;
      if (auto* outgoing = std::get_if<MemberMessage>(&effect)) {
        send_to(connection_->listener, [connection = connection_, message = std::move(*outgoing)] {
          connection->listener.receive(connection, message);
        });
      } else if (auto* message = std::get_if<CoordinatorMessage>(&effect)) {
        deliver(std::move(*message));
      } else if (const auto* call = std::get_if<Follower::Dial>(&effect)) {
        dial(call->endpoint);
      } else {
        become_coordinator(std::nullopt);
      }
    }
  }
}

void Process::dial(const std::string& to) {
  if (const ConnectionPtr old = std::exchange(connection_, nullptr)) {
    old->open_at_caller = false;
    send_to(old->listener, [old] {
      Process& listener = old->listener;
      if (!std::exchange(old->open_at_listener, false)) return;
      std::erase(listener.sessions_, old);
      if (listener.role_ && old->member != MemberId::none) {
        listener.role_->lose(old->member, "its connection closed", listener.world.now());
      }
    });
    world.guarantee_delivery(*this, old->listener);
  }
  if (to.empty()) return;
  connection_ = std::make_shared<Connection>(Connection{*this, world.at(to)});
  if (world.rejects(*this, connection_->listener)) {
    return after(1ms, [this, connection = connection_] {
      if (!std::exchange(connection->open_at_caller, false)) return;
      follower_.value().lose_connection(Follower::Loss::refused, world.now());
    });
  }
  world.send(*this, connection_->listener, [connection = connection_] {
    Process& listener = connection->listener;
    if (!listener.alive_) {
      const bool is_local = listener.host == connection->caller.host;
      return listener.close(connection,
                            is_local ? Follower::Loss::absent : Follower::Loss::refused);
    }
    connection->open_at_listener = true;
    listener.sessions_.push_back(connection);
  });
}

void Process::deliver(CoordinatorMessage message) {
  if (const auto* asked = std::get_if<ProbeRequest>(&message)) return probe_peers(*asked);
  if (const auto* request = std::get_if<Kill>(&message)) {
    if (kill(request->liveness_lock)) send(PeerDied{request->member});
    return;
  }
  trainer.value().receive(std::move(message));
}

void Process::probe_peers(const ProbeRequest& request) {
  ProbeReply reply;
  for (const Peer& peer : succession(follower_.value().last().value().view)) {
    const auto& named = request.members;
    if (!named.empty() && std::ranges::count(named, peer.member) == 0) continue;
    reply.unreachable.push_back(peer.member);
  }
  probe(std::move(reply), world.now() + world.policy.heartbeat_timeout + 20ms);
}

void Process::probe(ProbeReply open, Time deadline) {
  const std::size_t answered = std::erase_if(open.unreachable, [&](MemberId id) {
    const Process* other = world.find(id);
    return other != nullptr && other->alive_ && world.connected(*this, *other);
  });
  const bool is_first = world.now() + world.policy.heartbeat_timeout < deadline - 10ms;
  open.was_slow = open.was_slow || (answered > 0 && !is_first);
  if (open.unreachable.empty() || world.now() >= deadline)
    return after(1ms, [this, open] { send(open); });
  after(20ms, [this, open, deadline] { probe(open, deadline); });
}

bool Process::kill(const std::string& liveness_lock) {
  Process& victim = world.at(liveness_lock.substr(liveness_lock.find(' ') + 1));
  if (!world.local_peers_can_kill || victim.host != host || &victim == this) return false;
  // Processes that are cut off from each other cannot share a machine.
  if (!world.connected(*this, victim)) return false;
  victim.crash();
  return true;
}

void Process::become_coordinator(const std::optional<EpochRecord>& epoch) {
  world.trace(*this, "takes over");
  if (const std::optional<Decision>& last = follower_.value().last()) {
    role_.emplace(Candidacy{world.policy, *last, epoch, follower_->silence_time_left()},
                  world.now());
    ++world.checker.tally.failovers;
  } else {
    role_.emplace(epoch);
  }
}

// As a coordinator.

void Process::receive(const ConnectionPtr& connection, MemberMessage message) {
  if (!connection->open_at_listener) return;
  const Time now = world.now();
  if (role_ && connection->member != MemberId::none) {
    return role_->receive(connection->member, std::move(message), now);
  }
  if (connection->member != MemberId::none) return;
  const auto* rejoin = std::get_if<Rejoin>(&message);
  Admission admission = NotLeader{follower_ && rejoin != nullptr &&
                                  rejoin->successor_since < follower_->successor_since()};
  if (role_) admission = role_->greet(std::move(message), now);
  if (const auto* id = std::get_if<MemberId>(&admission)) {
    const auto former =
        std::find_if(sessions_.begin(), sessions_.end(),
                     [&](const ConnectionPtr& other) { return other->member == *id; });
    if (former != sessions_.end()) close(ConnectionPtr(*former));
    connection->member = *id;
  } else {
    reply(connection, std::get<CoordinatorMessage>(std::move(admission)));
    close(connection);
  }
}

void Process::reply(const ConnectionPtr& connection, CoordinatorMessage message) {
  send_to(connection->caller, [connection, message = std::move(message)] {
    if (connection->open_at_caller)
      connection->caller.follower_.value().receive(message, connection->caller.world.now());
  });
}

void Process::close(const ConnectionPtr& connection, Follower::Loss loss) {
  connection->open_at_listener = false;
  std::erase(sessions_, connection);
  send_to(connection->caller, [connection, loss] {
    if (!std::exchange(connection->open_at_caller, false)) return;
    connection->caller.follower_.value().lose_connection(loss, connection->caller.world.now());
  });
  world.guarantee_delivery(*this, connection->caller);
}

void Process::step_down() {
  role_.reset();
  proposal_.reset();
  while (!sessions_.empty()) close(ConnectionPtr(sessions_.back()));
}

void Process::apply_coordinator_effects() {
  if (role_.value().is_superseded()) return step_down();
  Effects effects = role_->effects();
  effects.messages = test::addressed_messages(effects);
  const auto lose_later = [this](MemberId id) {
    after(world.up_to(2ms), [this, id] {
      if (role_) role_->lose(id, "its process ended", world.now());
    });
  };
  for (const auto& [is_warning, text] : effects.log) world.trace(*this, text);
  for (const auto& [id, message] : effects.messages) world.checker.note_message(id, message);
  for (const Peer& peer : effects.kills) {
    if (kill(peer.liveness_lock)) lose_later(peer.member);
  }
  bool is_critical = false;
  for (auto& [id, message] : effects.messages) {
    is_critical = is_critical || !(std::holds_alternative<Alive>(message) ||
                                   std::holds_alternative<CoordinatorState>(message) ||
                                   std::holds_alternative<FailoverPending>(message));
    for (const ConnectionPtr& connection : sessions_) {
      if (connection->member == id) reply(connection, message);
    }
  }
  for (const auto& [id, endpoint] : effects.probes) {
    const Process& other = world.at(endpoint);
    const bool is_gone = !other.alive_ && world.connected(*this, other);
    if (is_gone && other.host == host) {
      lose_later(id);
    } else if (is_gone || world.rejects(*this, other)) {
      after(world.up_to(2ms), [this, id = id] {
        if (role_) role_->note_refusal(id, world.now());
      });
    }
  }
  if (effects.proposal) proposal_ = std::move(effects.proposal);
  if (role_->has_failed()) {
    step_down();
    campaigns_after_ = world.now() + 2 * world.policy.heartbeat_timeout;
  }
  if (is_critical) world.at_critical_moment(*this);
}

// The lease store, by the rules of recovery/control/leader_elector.cpp.

void Process::consult_lease_store() {
  LeaseStore& lease_store = world.lease_store.value();
  if (!follower_) return;
  Follower& follower = *follower_;
  const bool has_joined = member() != MemberId::none;
  if (!follower.suspects_coordinator() || follower.ended() ||
      (has_joined && !follower.uses_lease_store()))
    return;
  EpochRecord epoch = lease_store.epoch.value_or(EpochRecord{});
  if (follower.admitted() && !epoch.lists(member())) {
    return follower.end({Terminated::Reason::evicted, "by the lease store"});
  }
  if (world.now() < lease_store.lease_ends &&
      lease_store.holder->endpoint() != follower.dead_endpoint()) {
    return follower.note_leader(lease_store.holder->endpoint(), epoch.term, world.now());
  }
  if (has_joined ? !follower.admitted()
                 : !is_initial_member_ || lease_store.epoch || lease_store.is_folder)
    return;
  if (world.now() < campaigns_after_ || !follower.is_leaderless()) return;
  term_ = ++epoch.term;
  lease_store = {epoch, this, world.now() + world.policy.heartbeat_timeout, true,
                 lease_store.is_folder};
  become_coordinator(epoch);
  follower.note_leader(endpoint(), term_, world.now());
}

void Process::serve_lease_store() {
  LeaseStore& lease_store = world.lease_store.value();
  if (!lease_store.epoch && !proposal_) return;
  if (lease_store.epoch && lease_store.epoch->term != term_) return step_down();
  if (const Coordinator* leader = role_.value().leader(); leader && leader->outcome()) return;
  lease_store.holder = this;
  lease_store.lease_ends =
      world.now() + (role_->stands_aside() ? 0ms : world.policy.heartbeat_timeout);
  if (!proposal_) return;
  lease_store.epoch = std::exchange(proposal_, std::nullopt);
  after(world.up_to(10ms), [this, epoch = *lease_store.epoch] {
    if (role_ && term_ == epoch.term) role_->leader()->commit_epoch(epoch, world.now());
  });
  world.at_critical_moment(*this);
}

}  // namespace regroup::sim
