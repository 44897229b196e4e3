#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "recovery/protocol/coordinator/role.hpp"
#include "recovery/protocol/member/follower.hpp"
#include "tests/sim/trainer.hpp"
#include "tests/sim/world.hpp"

namespace regroup::sim {

/// One simulated process: a launcher or a member. It drives the production Follower and
/// CoordinatorRole on the simulated network, as recovery/control does on sockets.
class Process {
 public:
  Process(World& owner, int number, int machine) : world(owner), index(number), host(machine) {}

  void start_as_launcher();
  /// Without a `coordinator`, the member finds one through the lease store.
  void start_as_member(std::optional<Rank> rank, const Process* coordinator);

  void crash();
  void pause(Duration time);
  void command(const protocol::Command& command);

  /// Runs `event` on this process after `delay`, or after its pause if that ends later. A dead
  /// process runs nothing.
  void after(Duration delay, World::Event event);
  void send_to(Process& peer, World::Event arrival,
               World::Traffic traffic = World::Traffic::control);
  void send(protocol::MemberMessage message) { follower_.value().send(std::move(message)); }
  void disconnect() { follower_.value().disconnect(); }
  void exit();

  bool alive() const noexcept { return alive_; }
  bool paused() const noexcept { return alive_ && world.now() < paused_until_; }
  bool coordinates() const noexcept { return alive_ && role_; }
  bool has_given_up() const { return follower_.value().has_given_up(); }
  MemberId member() const { return follower_ ? follower_->member() : MemberId::none; }
  std::string endpoint() const { return std::to_string(host) + ':' + std::to_string(index); }

  World& world;
  const int index;
  const int host;
  std::optional<Trainer> trainer;
  bool reaches_lease_store = true;

 private:
  struct Connection {
    Process& caller;
    Process& listener;
    bool open_at_caller = true;
    bool open_at_listener = false;
    MemberId member = MemberId::none;
  };
  using ConnectionPtr = std::shared_ptr<Connection>;

  void run(const World::Event& event);
  void tick();
  void die();

  void apply_follower_effects();
  void dial(const std::string& endpoint);
  void deliver(protocol::CoordinatorMessage message);
  void probe_peers(const protocol::ProbeRequest& request);
  void probe(protocol::ProbeReply open, protocol::Time deadline);
  void notify_local_peer();
  bool kill(const std::string& liveness_lock);
  void become_coordinator(const std::optional<protocol::EpochRecord>& epoch);

  void apply_coordinator_effects();
  void receive(const ConnectionPtr& connection, protocol::MemberMessage message);
  void reply(const ConnectionPtr& connection, protocol::CoordinatorMessage message);
  void close(const ConnectionPtr& connection,
             protocol::Follower::Loss loss = protocol::Follower::Loss::closed);
  void step_down();

  void consult_lease_store();
  void serve_lease_store();

  bool alive_ = true;
  Time paused_until_{};
  std::optional<protocol::Follower> follower_;
  bool is_initial_member_ = false;
  ConnectionPtr connection_;
  std::optional<protocol::CoordinatorRole> role_;
  std::vector<ConnectionPtr> sessions_;
  protocol::Term term_ = 0;
  std::optional<protocol::EpochRecord> proposal_;
  Time campaigns_after_{};
};

}  // namespace regroup::sim
