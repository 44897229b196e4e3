#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "recovery/protocol/coordinator/takeover.hpp"
#include "tests/sim/referee.hpp"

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

/// A clock, a network and a source of chance, all following from one seed.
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
  /// False once nothing is left to happen.
  bool step();

  Process& spawn(int host);
  const std::vector<std::unique_ptr<Process>>& processes() const noexcept { return processes_; }
  Process& at(const std::string& endpoint) const {
    return *processes_[std::stoi(endpoint.substr(endpoint.find(':') + 1))];
  }
  Process* find(MemberId member) const;

  /// After an outage, a control line is dialled again at once. Data waits for TCP's back-off.
  enum class Traffic : std::uint8_t { control, data };

  /// In order, and never lost while the sender lives. It waits out cuts, and pauses of `to`.
  void send(const Process& from, const Process& to, Event arrival,
            Traffic traffic = Traffic::control);
  /// Keeps what was last sent from being lost: it is the kernel's word that a line has closed.
  void insure(const Process& from, const Process& to);
  /// Loses some of the last things that a dying process has sent.
  void lose_unsent(const Process& from);
  /// A cut that `rejects` answers each call with a reset, as some firewalls do.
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
  bool neighbours_can_kill = true;
  bool program_writes = true;  ///< To its state, between its calls.
  /// Runs when a process has just done something that it would be awkward to die after.
  std::function<void(Process&)> at_bad_moment = [](Process&) {};
  Referee referee{*this};

 private:
  struct Message {
    Time due;
    Event arrival;
    bool insured = false;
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
    std::uint64_t order = 0;
    Event event;

    bool operator<(const Timer& other) const {
      return std::pair(due, order) > std::pair(other.due, other.order);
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
