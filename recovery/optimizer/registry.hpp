#pragma once

#include "regroup/job.hpp"

namespace regroup::optimizer {

/// Counts as one of a job's optimizers while it lives.
///
/// Two that both reduced early would interleave their operations on a group, in an order that
/// depends on each rank's backward pass. So an optimizer does that only when it is alone.
class OptimizerRegistry {
 public:
  explicit OptimizerRegistry(const Job& job);
  OptimizerRegistry(const OptimizerRegistry&) = delete;
  OptimizerRegistry& operator=(const OptimizerRegistry&) = delete;
  ~OptimizerRegistry();

  bool alone() const;

 private:
  const Job* job_;
};

}  // namespace regroup::optimizer
