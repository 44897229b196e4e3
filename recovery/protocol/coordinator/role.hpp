#pragma once

#include <optional>
#include <string>
#include <utility>

#include "recovery/protocol/coordinator/coordinator.hpp"
#include "recovery/protocol/coordinator/failover.hpp"

namespace regroup::protocol {

/// The coordinator's side of the control protocol, as Service and the simulator drive it.
///
/// It holds either a Failover or a Coordinator, and passes each event to the one that it holds. A
/// job's first coordinator starts as a Coordinator. A successor starts as a Failover, which is
/// replaced by a Coordinator once it has won.
///
/// Each call is one event, and effects() returns what the driver must do about it. `now` comes from
/// any monotonic clock. Use it from one thread at a time.
class CoordinatorRole {
 public:
  /// Starts a job's first coordinator. It has an `epoch` if a lease store has elected it. See
  /// trace::Joined for `launch`.
  explicit CoordinatorRole(std::optional<EpochRecord> epoch = {}, std::int64_t launch = 0)
      : coordinator_(std::in_place, effects_, std::move(epoch), launch) {}

  /// Starts a successor.
  CoordinatorRole(Candidacy candidacy, Time now)
      : failover_(std::in_place, effects_, std::move(candidacy), now) {}

  CoordinatorRole(const CoordinatorRole&) = delete;
  CoordinatorRole& operator=(const CoordinatorRole&) = delete;

  /// Answers the first message on a connection, which must be a Hello, a Rejoin or a Command.
  Admission greet(MemberMessage message, Time now);
  Answer command(const Command& command, Time now);

  /// Handles a later message from a member that greet() has admitted.
  void receive(MemberId from, MemberMessage message, Time now);

  /// The member is known to be dead, or has closed its connection.
  void lose(MemberId member, std::string evidence, Time now);

  /// Another machine has refused a probe of the member's control endpoint.
  void note_refusal(MemberId member, Time now);

  /// Call it about once every Policy::heartbeat_interval().
  void tick(Time now);

  Effects effects() { return std::exchange(effects_, {}); }

  /// Null until the failover has won.
  Coordinator* leader() noexcept { return coordinator_ ? &*coordinator_ : nullptr; }

  /// Null until the first member has joined.
  const Policy* policy() const { return failover_ ? &failover_->policy() : coordinator_->policy(); }

  trace::Status status(Time now) const;

  /// Whether it is waiting for silent members that it cannot do without. They may be healthy and
  /// able to go on by themselves, so the driver should release the lease and let them elect another
  /// coordinator.
  bool stands_aside() const {
    return failover_ ? failover_->stands_aside() : coordinator_->stands_aside();
  }

  /// Whether a member has reported a later term. The driver must destroy this object at once.
  bool is_superseded() const noexcept { return is_superseded_; }

  /// Whether the failover has failed. The driver must apply the effects, give up the lease and
  /// destroy this object.
  bool has_failed() const noexcept { return failover_ && failover_->has_failed(); }

 private:
  void advance_failover(Time now);

  Effects effects_;
  std::optional<Failover> failover_;
  std::optional<Coordinator> coordinator_;
  bool is_superseded_ = false;
};

}  // namespace regroup::protocol
