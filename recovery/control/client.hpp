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

/// A member's connection to the coordinator. It runs a protocol::Follower on sockets and a clock.
///
/// Its thread, "regroup-member", is the heartbeat thread. It holds the liveness lock, sends the
/// heartbeats and trips the fault latch, whatever the training thread is doing. It may be called
/// from any thread.
class Client {
 public:
  struct Settings {
    std::optional<Address> coordinator;  ///< Numeric. Empty if etcd says where the coordinator is.
    std::string own_ip;                  ///< The address by which the other members reach this one.
    Duration timeout{};                  ///< How long the first coordinator may take to answer.
    /// Answers a DumpStack, on a thread of its own. It must return in bounded time.
    std::function<std::string()> backtrace = {};
  };

  /// Makes each heartbeat, on the client's thread. Its arguments are the coordinator's control
  /// endpoint, which is empty while there is no connection, and the control_time() until which the
  /// job's long phases last.
  using Pulse = std::function<protocol::Heartbeat(const std::string& coordinator,
                                                  protocol::Time extended_deadline)>;

  /// Opens the member's own control endpoint, and sends `hello` to the coordinator.
  Client(const Options& options, const Settings& settings, protocol::Hello hello, FaultLatch& latch,
         Pulse pulse);

  /// Disconnects. Before the job's End, the coordinator counts that as a death.
  ~Client();

  void send(protocol::MemberMessage message);

  /// Sends an extra heartbeat, which arrives before any message that is sent after this call.
  void beat();

  /// Blocks until the next Welcome, PeerList, StartUpLog, Offer or Decision. Returns nothing if the
  /// member has given up on the coordinator, or `deadline` passes. Throws Terminated once the
  /// member has ended.
  std::optional<protocol::CoordinatorMessage> await(
      std::optional<std::chrono::steady_clock::time_point> deadline = {});

  /// The End that this member has received, if any.
  std::optional<protocol::End> end() const;

  /// Whether the member has been without a coordinator for so long that it has stopped waiting.
  bool has_given_up() const;

  /// Whether the coordinator wants a report at the next step boundary.
  bool yield_requested() const noexcept { return yield_; }
  bool snapshot_requested() const noexcept { return yield_ && yield_takes_snapshot_; }

  /// Blocks until the coordinator says whether this member may inject that fault. With no
  /// coordinator to ask, it may.
  bool claim(std::uint32_t injection);

  /// Implements Job::store(). It waits through a failover, and throws Terminated if the member ends
  /// or gives up on the coordinator.
  protocol::StoreReply ask_store(protocol::StoreRequest request);

 private:
  protocol::Hello with_addresses(protocol::Hello hello) const;
  void start_elector(const Options& options);
  void post(std::function<void()> event);
  void apply_effects();
  void dial(const std::string& endpoint);
  void lose_connection(Connection::Failure failure, const std::string& why);
  void become_coordinator(const std::optional<protocol::EpochRecord>& epoch);
  void deliver(protocol::CoordinatorMessage message);
  void dump_stack();
  Duration tick();
  void announce_end();

  FaultLatch& latch_;
  const Pulse pulse_;
  const std::function<std::string()> backtrace_;
  const std::optional<Address> first_coordinator_;
  /// The first coordinator runs outside the workers, usually in a launcher. Once it needs a
  /// successor, that launcher can start no more workers.
  const bool outlives_launcher_;
  LivenessLock liveness_lock_;
  EventLoop loop_;
  std::unique_ptr<LeaderElector> elector_;
  Service endpoint_;
  std::atomic<bool> yield_ = false;
  std::atomic<bool> yield_takes_snapshot_ = false;

  // Only for the loop's thread.
  protocol::Follower follower_;
  PeerMonitor peer_monitor_;
  std::shared_ptr<Connection> connection_;
  bool is_local_ = false;  ///< The connection leads to this machine.
  std::thread dump_thread_;
  bool is_dumping_ = false;
  bool end_announced_ = false;
  bool retired_ = false;
  bool stopped_ = false;

  std::mutex store_mutex_;  ///< Held through a call of ask_store(). It guards the count.
  std::uint64_t store_requests_ = 0;

  /// Guards the fields below. The fault latch is changed while it is held.
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<protocol::CoordinatorMessage> inbox_;
  std::optional<bool> claimed_;
  std::optional<protocol::StoreReply> store_reply_;
  std::optional<protocol::End> end_;
  bool has_given_up_ = false;
};

/// Sends a command to a running job, and blocks for the answer. Throws std::runtime_error if the
/// coordinator cannot be reached, or does not answer.
protocol::Answer send_command(const Address& coordinator, const protocol::Command& command);

/// Does the same, but finds the coordinator and the key as a member would from `options`.
protocol::Answer send_command(const Options& options, protocol::Command command);

}  // namespace regroup
