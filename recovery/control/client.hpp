#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "recovery/control/connection.hpp"
#include "recovery/control/peer_monitor.hpp"
#include "recovery/control/service.hpp"
#include "recovery/protocol/member/follower.hpp"
#include "src/base/fault_latch.hpp"
#include "src/health/liveness_lock.hpp"

namespace regroup {

class LeaderElector;

/// Runs a protocol::Follower on sockets and a clock. Its thread holds the lifeline, sends the
/// heartbeats and trips the latch, whatever the training thread is doing. Any thread.
class Client {
 public:
  struct Settings {
    std::optional<Address> coordinator;  ///< Numeric. None if etcd says where it is.
    std::string own_ip;                  ///< By which the other members reach this one.
    Duration patience{};                 ///< For the first coordinator to answer.
    /// Answers a DumpStack, on a thread of its own. It must return in bounded time.
    std::function<std::string()> backtrace = {};
  };

  /// Gives each heartbeat, on the client's thread. It is told the coordinator's door, if one is
  /// open, and until when the job's long phases last, by control_time().
  using Pulse = std::function<protocol::Heartbeat(const std::string& coordinator,
                                                  protocol::Time extended_deadline)>;

  /// Opens the member's door, and says hello.
  Client(const Options& options, const Settings& settings, protocol::Hello hello, FaultLatch& latch,
         Pulse pulse);

  /// Hangs up, which before the job's End counts as a death.
  ~Client();

  void send(protocol::MemberMessage request);

  /// Sends a heartbeat ahead of its time, and of whatever is sent next.
  void beat();

  /// Blocks for the next Welcome, PeerList, Offer or Decision. Empty if no coordinator answers,
  /// or `deadline` passes. Throws Terminated once the member has ended.
  std::optional<protocol::CoordinatorMessage> await(
      std::optional<std::chrono::steady_clock::time_point> deadline = {});

  /// What the coordinator has said last, if it has ended this member.
  std::optional<protocol::End> end() const;

  /// Whether no coordinator answers.
  bool has_given_up() const;

  /// Whether the coordinator wants a report at the next step boundary.
  bool yield_requested() const noexcept { return yield_; }

  /// Whether this member may inject that fault. With no coordinator to ask, it may.
  bool claim(std::uint32_t injection);

 private:
  protocol::Hello complete(protocol::Hello hello) const;
  void start_elector(const Options& options);
  void post(std::function<void()> event);
  void apply_effects();
  void dial(const std::string& endpoint);
  void lose_line(Connection::Failure failure, const std::string& why);
  void take_over(std::optional<protocol::EpochRecord> epoch);
  void deliver(protocol::CoordinatorMessage order);
  void dump_stack();
  Duration tick();
  void announce_end();

  FaultLatch& latch_;
  const Pulse pulse_;
  const std::function<std::string()> backtrace_;
  const std::optional<Address> first_coordinator_;
  const bool outlives_launcher_;
  LivenessLock liveness_lock_;
  EventLoop loop_;
  std::unique_ptr<LeaderElector> elector_;
  Service endpoint_;
  std::atomic<bool> yield_ = false;

  // The loop's thread alone.
  protocol::Follower follower_;
  PeerMonitor peer_monitor_;
  std::shared_ptr<Connection> connection_;
  bool is_local_ = false;  ///< It leads to this machine.
  std::thread dump_thread_;
  bool is_dumping_ = false;
  bool end_announced_ = false;
  bool retired_ = false;
  bool stopped_ = false;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<protocol::CoordinatorMessage> inbox_;
  std::optional<bool> claimed_;
  std::optional<protocol::End> end_;
  bool has_given_up_ = false;
};

/// Gives a running job a command. Throws std::runtime_error if it cannot be reached, or does not
/// answer.
protocol::Answer send_command(const Address& coordinator, const protocol::Command& command);

/// Likewise, with the address and the key that a member would take from `options`.
protocol::Answer send_command(const Options& options, protocol::Command command);

}  // namespace regroup
