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

/// Watches a member's peers for what the coordinator cannot see: deaths on the member's machine,
/// and links that are broken between members alone. Use it on the loop's thread.
class PeerMonitor {
 public:
  /// `tell` sends to the coordinator, from any thread.
  PeerMonitor(EventLoop& loop, FaultLatch& latch, const protocol::Policy& policy,
              std::function<void(protocol::MemberMessage)> tell);

  void adopt(const protocol::View& view, MemberId self);

  /// Call with each heartbeat. A member that is `alone` has no coordinator to hear faults from.
  void watch(const protocol::Heartbeat& heartbeat, bool alone, protocol::Time now);

  void survey(const protocol::ProbeRequest& survey);
  void expel(const protocol::Kill& expel);

 private:
  /// Tells whether the door was reached, and whether that took more than one knock.
  using Probed = std::function<void(bool is_reached, bool was_slow)>;

  void probe(const Address& endpoint, int tries, Probed done, bool is_first = true);
  void watch_neighbour(int self);
  void check_link(MemberId id);
  void check_liveness_locks();

  EventLoop& loop_;
  FaultLatch& latch_;
  const Duration timeout_;
  const Duration probe_timeout_;
  const int probes_ =
      static_cast<int>(timeout_ / probe_timeout_) + 2;  ///< They outlast the timeout.
  const std::function<void(protocol::MemberMessage)> tell_;
  protocol::View view_;
  MemberId self_ = MemberId::none;
  std::map<MemberId, protocol::Time> awaited_since_;
  std::vector<std::optional<LivenessLockView>> liveness_locks_;
  std::unique_ptr<LivenessWatch> neighbour_;
};

}  // namespace regroup
