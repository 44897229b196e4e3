#pragma once

#include <cstdint>

#include "regroup/gradient_reducer.hpp"
#include "src/kernels/exact_sum.hpp"

namespace regroup::optimizer {

/// This rank's terms of the sums that all ranks need before a step's update. The sums travel as
/// integers, so the order of the ranks does not matter. It is implemented in gradient_reducer.cpp.
struct StepTotals {
  kernels::ExactSum squares;
  kernels::ExactSum loss;
  std::int64_t early_reducers = 0;  ///< Ranks that have called ReplicaOptimizer::finish().

  /// Replaces the fields by their sums over `world`. See detail::summarize_step().
  detail::StepSummary summarize(const Group& world, int microbatches, double scale,
                                double max_norm);
};

}  // namespace regroup::optimizer
