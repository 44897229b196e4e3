#include "tests/sim/process.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace regroup::sim {

using namespace protocol;

// Life and death.

void Process::start_as_launcher() {
  coordinator_.emplace();
  if (world.lease_store) coordinator_->seek_lease_store();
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
  tell_neighbour();
  world.referee.note_loss();
}

/// The next member on its machine watches its lifeline.
void Process::tell_neighbour() {
  const auto& all = world.processes();
  for (std::size_t step = 1; step < all.size() && member() != MemberId::none; ++step) {
    Process& other = *all[(index + step) % all.size()];
    if (other.host != host || !other.follower_ || !other.follower_->admitted()) continue;
    if (!world.neighbours_can_kill || !world.connected(*this, other)) return;
    return other.after(world.up_to(2ms), [&other, id = member()] { other.tell(PeerDied{id}); });
  }
}

void Process::exit() {
  hang_up();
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
    if (coordinator_) coordinator_->command(command, world.now());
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
  if (alive_ && coordinator_) apply_coordinator_effects();
}

void Process::tick() {
  after(world.policy.heartbeat_interval(), [this] { tick(); });
  if (coordinator_) coordinator_->tick(world.now());
  if (world.lease_store && world.lease_store->up && reaches_lease_store) {
    coordinator_ ? serve_lease_store() : consult_lease_store();
  } else if (proposal_ && !world.lease_store.value().epoch && world.one_in(8)) {
    proposal_.reset();  // The folder has not answered in time, so the job forms without it.
    coordinator_.value().commit_epoch(std::nullopt, world.now());
  }
  if (follower_) follower_->tick(trainer.value().pulse(), world.now());
}

// As a member.

void Process::apply_follower_effects() {
  for (auto effects = follower_.value().effects(); !effects.empty();
       effects = follower_->effects()) {
    for (Follower::Effect& effect : effects) {
      if (!alive_) return;
      if (auto* request = std::get_if<MemberMessage>(&effect)) {
        send_to(line_->listener, [line = line_, request = std::move(*request)] {
          line->listener.hear(line, request);
        });
      } else if (auto* order = std::get_if<CoordinatorMessage>(&effect)) {
        deliver(std::move(*order));
      } else if (const auto* call = std::get_if<Follower::Dial>(&effect)) {
        dial(call->endpoint);
      } else {
        take_over(std::nullopt);
      }
    }
  }
}

void Process::dial(const std::string& to) {
  if (const LinePtr old = std::exchange(line_, nullptr)) {
    old->open_at_caller = false;
    send_to(old->listener, [old] {
      Process& listener = old->listener;
      if (!std::exchange(old->open_at_listener, false)) return;
      std::erase(listener.sessions_, old);
      if (listener.coordinator_ && old->member != MemberId::none) {
        listener.coordinator_->lose(old->member, "its connection closed", listener.world.now());
      }
    });
    world.insure(*this, old->listener);
  }
  if (to.empty()) return;
  line_ = std::make_shared<Line>(Line{*this, world.at(to)});
  if (world.rejects(*this, line_->listener)) {
    return after(1ms, [this, line = line_] {
      if (!std::exchange(line->open_at_caller, false)) return;
      follower_.value().lose_line(Follower::Loss::refused, world.now());
    });
  }
  world.send(*this, line_->listener, [line = line_] {
    Process& listener = line->listener;
    if (!listener.alive_) {
      const bool is_local = listener.host == line->caller.host;
      return listener.hang_up_on(line, is_local ? Follower::Loss::absent : Follower::Loss::refused);
    }
    line->open_at_listener = true;
    listener.sessions_.push_back(line);
  });
}

void Process::deliver(CoordinatorMessage order) {
  if (const auto* asked = std::get_if<ProbeRequest>(&order)) return survey(*asked);
  if (const auto* expel = std::get_if<Kill>(&order)) {
    if (kill(expel->liveness_lock)) tell(PeerDied{expel->member});
    return;
  }
  trainer.value().obey(std::move(order));
}

void Process::survey(const ProbeRequest& survey) {
  ProbeReply findings;
  for (const Peer& peer : succession(follower_.value().last().value().view)) {
    const auto& named = survey.members;
    if (!named.empty() && std::count(named.begin(), named.end(), peer.member) == 0) continue;
    findings.unreachable.push_back(peer.member);
  }
  probe(std::move(findings), world.now() + world.policy.heartbeat_timeout + 20ms);
}

void Process::probe(ProbeReply open, Time deadline) {
  const std::size_t answered = std::erase_if(open.unreachable, [&](MemberId id) {
    const Process* other = world.find(id);
    return other != nullptr && other->alive_ && world.connected(*this, *other);
  });
  const bool is_first = world.now() + world.policy.heartbeat_timeout < deadline - 10ms;
  open.was_slow = open.was_slow || (answered > 0 && !is_first);
  if (open.unreachable.empty() || world.now() >= deadline)
    return after(1ms, [this, open] { tell(open); });
  after(20ms, [this, open, deadline] { probe(open, deadline); });
}

bool Process::kill(const std::string& liveness_lock) {
  Process& victim = world.at(liveness_lock.substr(liveness_lock.find(' ') + 1));
  if (!world.neighbours_can_kill || victim.host != host || &victim == this) return false;
  if (!world.connected(*this, victim)) return false;  // Then they are not on one machine after all.
  victim.crash();
  return true;
}

void Process::take_over(std::optional<EpochRecord> epoch) {
  world.trace(*this, "takes over");
  if (const std::optional<Decision>& last = follower_.value().last()) {
    coordinator_.emplace(world.policy, *last, std::move(epoch), world.now(),
                         follower_->patience_left());
    ++world.referee.tally.takeovers;
  } else {
    coordinator_.emplace(std::move(epoch));
  }
}

// As a coordinator.

void Process::hear(const LinePtr& line, MemberMessage request) {
  if (!line->open_at_listener) return;
  const Time now = world.now();
  if (coordinator_ && line->member != MemberId::none) {
    return coordinator_->receive(line->member, std::move(request), now);
  }
  if (line->member != MemberId::none) return;
  const auto* rejoin = std::get_if<Rejoin>(&request);
  Coordinator::Admission admission = NotLeader{
      follower_ && rejoin != nullptr && rejoin->successor_since < follower_->successor_since()};
  if (coordinator_) {
    admission = rejoin != nullptr ? coordinator_->rejoin(*rejoin, now)
                                  : coordinator_->join(std::get<Hello>(std::move(request)), now);
  }
  if (const auto* id = std::get_if<MemberId>(&admission)) {
    const auto former = std::find_if(sessions_.begin(), sessions_.end(),
                                     [&](const LinePtr& other) { return other->member == *id; });
    if (former != sessions_.end()) hang_up_on(LinePtr(*former));
    line->member = *id;
  } else {
    reply(line, std::get<CoordinatorMessage>(std::move(admission)));
    hang_up_on(line);
  }
}

void Process::reply(const LinePtr& line, CoordinatorMessage order) {
  send_to(line->caller, [line, order = std::move(order)] {
    if (line->open_at_caller)
      line->caller.follower_.value().receive(order, line->caller.world.now());
  });
}

void Process::hang_up_on(const LinePtr& line, Follower::Loss loss) {
  line->open_at_listener = false;
  std::erase(sessions_, line);
  send_to(line->caller, [line, loss] {
    if (!std::exchange(line->open_at_caller, false)) return;
    line->caller.follower_.value().lose_line(loss, line->caller.world.now());
  });
  world.insure(*this, line->caller);
}

void Process::step_down() {
  coordinator_.reset();
  proposal_.reset();
  while (!sessions_.empty()) hang_up_on(LinePtr(sessions_.back()));
}

void Process::apply_coordinator_effects() {
  if (coordinator_.value().has_lost_leadership()) return step_down();
  Effects effects = coordinator_->effects().spelt_out();
  const auto lose_later = [this](MemberId id) {
    after(world.up_to(2ms), [this, id] {
      if (coordinator_) coordinator_->lose(id, "its process ended", world.now());
    });
  };
  for (const auto& [alarming, text] : effects.notes) world.trace(*this, text);
  for (const auto& [id, order] : effects.orders) world.referee.note_order(id, order);
  for (const Peer& peer : effects.kills) {
    if (kill(peer.liveness_lock)) lose_later(peer.member);
  }
  bool is_awkward = false;
  for (auto& [id, order] : effects.orders) {
    is_awkward = is_awkward || !(std::holds_alternative<Alive>(order) ||
                                 std::holds_alternative<CoordinatorState>(order) ||
                                 std::holds_alternative<FailoverPending>(order));
    for (const LinePtr& line : sessions_) {
      if (line->member == id) reply(line, order);
    }
  }
  for (const auto& [id, endpoint] : effects.probes) {
    const Process& other = world.at(endpoint);
    const bool is_gone = !other.alive_ && world.connected(*this, other);
    if (is_gone && other.host == host) {
      lose_later(id);
    } else if (is_gone || world.rejects(*this, other)) {
      after(world.up_to(2ms), [this, id = id] {
        if (coordinator_) coordinator_->note_refusal(id, world.now());
      });
    }
  }
  if (effects.proposal) proposal_ = std::move(effects.proposal);
  if (coordinator_->outcome() && !coordinator_->is_leader()) {
    step_down();
    rest_until_ = world.now() + 2 * world.policy.heartbeat_timeout;
  }
  if (is_awkward) world.at_bad_moment(*this);
}

// With the arbiter, by the rules of control/elector.cpp.

void Process::consult_lease_store() {
  LeaseStore& lease_store = world.lease_store.value();
  if (!follower_) return;
  Follower& follower = *follower_;
  const bool has_joined = member() != MemberId::none;
  if (!follower.is_doubtful() || follower.ended() || (has_joined && !follower.uses_lease_store()))
    return;
  EpochRecord epoch = lease_store.epoch.value_or(EpochRecord{});
  if (follower.admitted() && !epoch.lists(member())) {
    return follower.end({Terminated::Reason::evicted, "by the arbiter"});
  }
  if (world.now() < lease_store.lease_ends &&
      lease_store.holder->endpoint() != follower.dead_endpoint()) {
    return follower.refer(lease_store.holder->endpoint(), epoch.term, world.now());
  }
  if (has_joined ? !follower.admitted()
                 : !is_initial_member_ || lease_store.epoch || lease_store.is_folder)
    return;
  if (world.now() < rest_until_ || !follower.is_leaderless()) return;
  term_ = ++epoch.term;
  lease_store = {epoch, this, world.now() + world.policy.heartbeat_timeout, true,
                 lease_store.is_folder};
  take_over(epoch);
  follower.refer(endpoint(), term_, world.now());
}

void Process::serve_lease_store() {
  LeaseStore& lease_store = world.lease_store.value();
  if (!lease_store.epoch && !proposal_) return;
  if (lease_store.epoch && lease_store.epoch->term != term_) return step_down();
  if (coordinator_.value().outcome()) return;
  lease_store.holder = this;
  lease_store.lease_ends =
      world.now() + (coordinator_->stands_aside() ? 0ms : world.policy.heartbeat_timeout);
  if (!proposal_) return;
  lease_store.epoch = std::exchange(proposal_, std::nullopt);
  after(world.up_to(10ms), [this, epoch = *lease_store.epoch] {
    if (coordinator_ && term_ == epoch.term) coordinator_->commit_epoch(epoch, world.now());
  });
  world.at_bad_moment(*this);
}

}  // namespace regroup::sim
