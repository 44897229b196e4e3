#pragma once

#include <vector>

#include "chaos/schedule.hpp"
#include "protocol/declaration.hpp"
#include "trace/status.hpp"

namespace regroup::tools::chaos {

/// A job at the moment before a burst.
struct Circumstances {
  protocol::Policy policy;
  trace::Status status;
  FaultBoard::Progress progress;
  bool has_checkpoint = false;
  int restarts_left = 0;
  Duration patience{};  ///< The watchdog's.
};

struct Allowance {
  std::vector<Blow> blows;
  bool overwhelms = false;  ///< They may take the last copy of some state, and cost a roll-back.
  bool may_stop = false;    ///< The job may answer them by stopping with a checkpoint.
};

/// Those of a burst's blows that the job is bound to survive, whomever they hit: by itself, or by
/// stopping with a checkpoint. None if the first is not among them.
Allowance allow(const std::vector<Blow>& blows, const Circumstances& job);

}  // namespace regroup::tools::chaos
