#include "recovery/protocol/coordinator/operator_requests.hpp"

#include <fmt/core.h>

#include <utility>

namespace regroup::protocol {

Answer OperatorRequests::add(const Command& command, Time now) {
  switch (command.verb) {
    case Command::Verb::drain: {
      Member* member = members_.holder_of(command.rank);
      if (member == nullptr) return {false, fmt::format("nobody has rank {}", command.rank)};
      members_.mark_leaving(*member);
      return {true, member->name() + " leaves at the next step boundary"};
    }
    case Command::Verb::pause:
      state_.paused = true;
      return {true, "the job pauses at the next step boundary"};
    case Command::Verb::proceed:
      if (!std::exchange(state_.paused, false)) return {false, "the job is not paused"};
      return {true, "the job continues"};
    case Command::Verb::checkpoint:
      if (is_known(policy_) && !policy_.can_save()) {
        return {false, "the job has no checkpoint folder"};
      }
      wants_checkpoint_ = true;
      return {true, "the job saves at the next step boundary"};
    case Command::Verb::stop:
      state_.stopping = true;
      start_grace_period(now);  // At once, so that a recovery that is under way cannot outlast it.
      return {true, "the job stops at the next step boundary"};
    default: return {};
  }
}

void OperatorRequests::carry_out(Decision& decision) {
  decision.checkpoint = std::exchange(wants_checkpoint_, false);
  decision.hold = state_.paused;
  if (!state_.stopping) leaving_since_.reset();
}

}  // namespace regroup::protocol
