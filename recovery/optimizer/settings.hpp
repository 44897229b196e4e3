#pragma once

#include <span>

#include "regroup/replica_optimizer.hpp"

namespace regroup::optimizer {

/// The range in which dynamic loss scaling keeps the scale.
inline constexpr double least_loss_scale = 1;
inline constexpr double greatest_loss_scale = 0x1p64;

/// Checks the arguments of ReplicaOptimizer's constructor. Throws UsageError for the first mistake.
void validate(std::span<const Parameter> parameters, const AdamW& adam,
              const OptimizerOptions& options);

/// Declares these arguments with Job::require_same(), so that a member with others is refused.
void require_same(Job& job, std::span<const Parameter> parameters, const AdamW& adam,
                  const OptimizerOptions& options);

}  // namespace regroup::optimizer
