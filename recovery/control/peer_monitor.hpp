#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "recovery/control/connection.hpp"
#include "recovery/protocol/messages.hpp"
#include "src/base/fault_latch.hpp"
#include "src/health/liveness_lock.hpp"

namespace regroup {

/// Watches a member's peers for what the coordinator cannot see: deaths on machines other than
/// the coordinator's, and broken links between members. Use it on the loop's thread.
class PeerMonitor {
 public:
  /// `send` sends a message to the coordinator. It must be callable from any thread.
  PeerMonitor(EventLoop& loop, FaultLatch& latch, const protocol::Policy& policy,
              std::function<void(protocol::MemberMessage)> send);

  void adopt(const protocol::View& view, MemberId self);

  /// Call it with each heartbeat. A member that `has_given_up` on the coordinator gets no Stop, so
  /// this then trips the latch for deaths and for a request to leave.
  void watch(const protocol::Heartbeat& heartbeat, bool has_given_up, protocol::Time now);

  void probe_peers(const protocol::ProbeRequest& request);
  void kill(const protocol::Kill& request);

 private:
  /// Receives whether the control endpoint was reached, and whether that took more than one probe.
  using Probed = std::function<void(bool is_reached, bool was_slow)>;

  void probe(const Address& endpoint, int tries, Probed done, bool is_first = true);
  void watch_local_peer(int self);
  void check_link(MemberId id);
  void check_liveness_locks();

  EventLoop& loop_;
  FaultLatch& latch_;
  const Duration timeout_;
  const Duration probe_timeout_;
  /// Enough tries to outlast the heartbeat timeout.
  const int probe_tries_ = static_cast<int>(timeout_ / probe_timeout_) + 2;
  const std::function<void(protocol::MemberMessage)> send_;
  protocol::View view_;
  MemberId self_ = MemberId::none;
  std::map<MemberId, protocol::Time> awaited_since_;
  std::vector<std::optional<LivenessLockView>> liveness_locks_;
  std::unique_ptr<LivenessWatch> local_peer_watch_;
};

}  // namespace regroup
