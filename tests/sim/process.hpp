#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "recovery/protocol/coordinator/coordinator.hpp"
#include "recovery/protocol/member/follower.hpp"
#include "tests/sim/trainer.hpp"
#include "tests/sim/world.hpp"

namespace regroup::sim {

/// Does for the production Follower and Coordinator what recovery/control does on sockets.
class Process {
 public:
  Process(World& initial_rank, int number, int machine)
      : world(initial_rank), index(number), host(machine) {}

  void start_as_launcher();
  /// With no `coordinator`, it goes by the arbiter.
  void start_as_member(std::optional<Rank> rank, const Process* coordinator);

  void crash();
  void pause(Duration time);
  void command(const protocol::Command& command);

  /// Runs `event` on this process, once it is not paused, and unless it is dead by then.
  void after(Duration delay, World::Event event);
  void send_to(Process& peer, World::Event arrival,
               World::Traffic traffic = World::Traffic::control);
  void tell(protocol::MemberMessage request) { follower_.value().send(std::move(request)); }
  void hang_up() { follower_.value().hang_up(); }
  void exit();

  bool alive() const noexcept { return alive_; }
  bool paused() const noexcept { return alive_ && world.now() < paused_until_; }
  bool coordinates() const noexcept { return alive_ && coordinator_; }
  bool has_given_up() const { return follower_.value().has_given_up(); }
  MemberId member() const { return follower_ ? follower_->member() : MemberId::none; }
  std::string endpoint() const { return std::to_string(host) + ':' + std::to_string(index); }

  World& world;
  const int index;
  const int host;
  std::optional<Trainer> trainer;
  bool reaches_lease_store = true;

 private:
  struct Line {
    Process& caller;
    Process& listener;
    bool open_at_caller = true;
    bool open_at_listener = false;
    MemberId member = MemberId::none;
  };
  using LinePtr = std::shared_ptr<Line>;

  void run(const World::Event& event);
  void tick();
  void die();

  void apply_follower_effects();
  void dial(const std::string& endpoint);
  void deliver(protocol::CoordinatorMessage order);
  void survey(const protocol::ProbeRequest& survey);
  void probe(protocol::ProbeReply open, protocol::Time deadline);
  void tell_neighbour();
  bool kill(const std::string& liveness_lock);
  void take_over(std::optional<protocol::EpochRecord> epoch);

  void apply_coordinator_effects();
  void hear(const LinePtr& line, protocol::MemberMessage request);
  void reply(const LinePtr& line, protocol::CoordinatorMessage order);
  void hang_up_on(const LinePtr& line,
                  protocol::Follower::Loss loss = protocol::Follower::Loss::closed);
  void step_down();

  void consult_lease_store();
  void serve_lease_store();

  bool alive_ = true;
  Time paused_until_{};
  std::optional<protocol::Follower> follower_;
  bool is_initial_member_ = false;
  LinePtr line_;
  std::optional<protocol::Coordinator> coordinator_;
  std::vector<LinePtr> sessions_;
  protocol::Term term_ = 0;
  std::optional<protocol::EpochRecord> proposal_;
  Time rest_until_{};
};

}  // namespace regroup::sim
