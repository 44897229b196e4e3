#pragma once

#include <vector>

#include "recovery/protocol/declaration.hpp"
#include "src/trace/status.hpp"
#include "tools/chaos/schedule.hpp"

namespace regroup::tools::chaos {

/// A job at the moment before a burst.
struct JobSnapshot {
  protocol::Policy policy;
  trace::Status status;
  FaultBoard::Progress progress;
  bool has_checkpoint = false;
  int restarts_left = 0;
  Duration hang_timeout{};  ///< The watchdog's.
};

struct FaultBudget {
  std::vector<PlannedFault> faults;
  /// The faults may take the last copy of some state, and so cost a roll-back.
  bool may_lose_state = false;
  bool may_stop = false;  ///< The job may answer them by stopping with a checkpoint.
};

/// Those of a burst's blows that the job is bound to survive, whomever they hit: by itself, or by
/// stopping with a checkpoint. None if the first is not among them.
FaultBudget survivable_faults(const std::vector<PlannedFault>& faults, const JobSnapshot& job);

}  // namespace regroup::tools::chaos
