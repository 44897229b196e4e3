#pragma once

#include "regroup/types.hpp"

namespace regroup::protocol {

/// How a launcher is to start one worker again, when the job restarts all of them. The new workers
/// form a new job, which resumes from the best checkpoint.
struct Restart {
  int world = 0;
  int max_world = 0;
  Rank rank = -1;  ///< -1 for a spare.

  bool operator==(const Restart&) const = default;
};

}  // namespace regroup::protocol
