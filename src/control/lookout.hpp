#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "base/fault_latch.hpp"
#include "control/connection.hpp"
#include "detect/lifeline.hpp"
#include "protocol/messages.hpp"

namespace regroup {

/// Watches a member's peers for what the coordinator cannot see: deaths on the member's machine,
/// and links that are broken between members alone. Use it on the loop's thread.
class Lookout {
 public:
  /// `tell` sends to the coordinator, from any thread.
  Lookout(EventLoop& loop, FaultLatch& latch, const protocol::Policy& policy,
          std::function<void(protocol::Request)> tell);

  void adopt(const protocol::View& view, MemberId self);

  /// Call with each heartbeat. A member that is `alone` has no coordinator to hear faults from.
  void watch(const protocol::Heartbeat& heartbeat, bool alone, protocol::Time now);

  void survey(const protocol::Survey& survey);
  void expel(const protocol::Expel& expel);

 private:
  /// Tells whether the door was reached, and whether that took more than one knock.
  using Probed = std::function<void(bool is_reached, bool was_slow)>;

  void probe(const Address& door, int tries, Probed done, bool is_first = true);
  void watch_neighbour(int self);
  void check_link(MemberId id);
  void check_lifelines();

  EventLoop& loop_;
  FaultLatch& latch_;
  const Duration timeout_;
  const Duration knock_time_;
  const int knocks_ = static_cast<int>(timeout_ / knock_time_) + 2;  ///< They outlast the timeout.
  const std::function<void(protocol::Request)> tell_;
  protocol::View view_;
  MemberId self_ = MemberId::none;
  std::map<MemberId, protocol::Time> awaited_since_;
  std::vector<std::optional<LifelineView>> lifelines_;
  std::unique_ptr<LifelineWatch> neighbour_;
};

}  // namespace regroup
