#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "recovery/protocol/messages.hpp"
#include "tests/sim/checker.hpp"

namespace regroup::sim {

using namespace std::chrono_literals;
using protocol::Time;

class Process;

/// Stands in for etcd, or for the checkpoint folder.
struct LeaseStore {
  std::optional<protocol::EpochRecord> epoch;
  Process* holder = nullptr;
  Time lease_ends{};
  bool up = true;
  bool is_folder = false;  ///< The first coordinator is a launcher, which nobody has elected.
};

/// A clock, a network and a random generator, all determined by one seed. The whole simulation runs
/// on one thread.
class World {
 public:
  using Event = std::function<void()>;

  World(std::uint64_t seed, bool verbose);
  ~World();

  Time now() const noexcept { return now_; }
  int below(int bound) { return static_cast<int>(random_() % bound); }
  bool one_in(int times) { return below(times) == 0; }
  Duration up_to(Duration most) { return Duration(1 + random_() % most.count()); }

  void after(Duration delay, Event event);
  /// Runs the next event. Returns false if there is none.
  bool step();

  Process& spawn(int host);
  const std::vector<std::unique_ptr<Process>>& processes() const noexcept { return processes_; }
  Process& at(const std::string& endpoint) const {
    return *processes_[std::stoi(endpoint.substr(endpoint.find(':') + 1))];
  }
  Process* find(MemberId member) const;

  /// After an outage, a control connection is redialled at once, whereas data waits for TCP's
  /// back-off.
  enum class Traffic : std::uint8_t { control, data };

  /// Messages arrive in order, and are never lost while the sender lives. A cut, or a pause of
  /// `to`, only delays them.
  void send(const Process& from, const Process& to, Event arrival,
            Traffic traffic = Traffic::control);
  /// Keeps the last message from being lost in a crash. It stands for the kernel's notice that a
  /// connection has closed.
  void guarantee_delivery(const Process& from, const Process& to);
  /// Drops some of the last messages that a dying process has sent.
  void lose_unsent(const Process& from);
  /// Adds (+1) or removes (-1) a cut in one direction. A cut that `rejects` answers each new
  /// connection with a reset, as some firewalls do.
  void cut(const Process& from, const Process& to, int change, bool rejects = false);
  bool rejects(const Process& a, const Process& b);
  bool connected(const Process& a, const Process& b);
  void wake_channels();

  bool verbose() const noexcept { return verbose_; }
  void trace(const Process& process, std::string_view text) const;

  protocol::Policy policy;
  MeshShape shape;
  std::optional<LeaseStore> lease_store;
  Duration slowest_message = 2ms;
  bool local_peers_can_kill = true;
  bool program_writes = true;  ///< The program writes to its state between its calls.
  /// Runs when a process has just done something after which its death is hardest to handle.
  std::function<void(Process&)> at_critical_moment = [](Process&) {};
  Checker checker{*this};

 private:
  struct Message {
    Time due;
    Event arrival;
    bool is_guaranteed = false;
  };

  struct Channel {
    std::deque<Message> queue;
    int cuts = 0;
    int rejections = 0;
    Time cut_at{};
    Time retries_at{};
    bool pumping = false;
  };

  struct Timer {
    Time due;
    std::uint64_t message = 0;
    Event event;

    bool operator<(const Timer& other) const {
      return std::pair(due, message) > std::pair(other.due, other.message);
    }
  };

  Channel& control(const Process& from, const Process& to);
  void pump(Channel& channel, int to);

  std::mt19937_64 random_;
  const bool verbose_;
  Time now_ = 1s;
  std::uint64_t events_ = 0;
  std::vector<Timer> timers_;
  std::map<std::tuple<int, int, Traffic>, Channel> channels_;
  std::vector<std::unique_ptr<Process>> processes_;
};

}  // namespace regroup::sim
