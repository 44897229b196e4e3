#pragma once

#include <optional>

#include "recovery/protocol/coordinator/membership.hpp"

namespace regroup::protocol {

/// Takes an operator's commands and the members' requests to leave, and remembers them until a
/// decision at a step boundary has carried them out. Part of the Coordinator.
class OperatorRequests {
 public:
  OperatorRequests(const Policy& policy, CoordinatorState& state, Membership& members)
      : policy_(policy), state_(state), members_(members) {}

  /// For `drain`, `pause`, `proceed`, `checkpoint` and `stop`.
  Answer add(const Command& command, Time now);

  /// Whether some request needs a decision. A pause needs none: the ranks only have to report.
  bool need_decision() const { return is_leaving() || wants_checkpoint_; }
  /// Puts the requests into the decision that is about to be announced.
  void carry_out(Decision& decision);

  /// Starts the grace period, if a rank or the whole job is to leave and it has not started yet.
  void start_grace_period(Time now) {
    if (is_leaving() && !leaving_since_) leaving_since_ = now;
  }
  bool is_in_grace_period() const noexcept { return leaving_since_.has_value(); }
  /// Whether more than that `share` of the grace period has passed.
  bool has_used_grace(double share, Time now) const {
    return leaving_since_ && now - *leaving_since_ > policy_.grace_period * share;
  }

 private:
  bool is_leaving() const { return state_.stopping || members_.leaver() != nullptr; }

  const Policy& policy_;
  CoordinatorState& state_;
  Membership& members_;

  bool wants_checkpoint_ = false;
  std::optional<Time> leaving_since_;
};

}  // namespace regroup::protocol
