#pragma once

#include "recovery/state/parts.hpp"
#include "regroup/job.hpp"

namespace regroup {

/// Fills a member's table from one checkpoint, of either tier. For the job's thread.
struct StateReader {
  /// Throws checkpoint::Damaged or std::system_error, and Terminated if the checkpoint is of
  /// another model.
  void read(const checkpoint::Store& store, const checkpoint::Id& id) const;

  StateHolder holder;
  Job::Reshard reshard;           ///< Empty if the program has no such hook.
  std::function<void()> loading;  ///< A failpoint, before the values are read.
};

}  // namespace regroup
