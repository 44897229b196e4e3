#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "recovery/optimizer/gradient_sums.hpp"
#include "recovery/optimizer/parameter_exchange.hpp"
#include "recovery/optimizer/parameter_layout.hpp"
#include "src/kernels/optimizer.hpp"

namespace regroup::optimizer {

/// The parameters whose copies lie in one group, with their gradient sums and their sharded AdamW
/// state. An optimizer has up to two sets: the dense parameters, and the experts'. Use it from the
/// job's thread.
class ParameterSet {
 public:
  /// Declares state under `prefix`. `layout` must have elements.
  ParameterSet(Job& job, const Group& group, const std::string& prefix, ParameterLayout layout,
               const OptimizerOptions& options);
  ParameterSet(const ParameterSet&) = delete;
  ParameterSet& operator=(const ParameterSet&) = delete;

  GradientSums& gradients() noexcept { return gradients_; }

  /// When the job starts: gives every rank the parameters of the group's oldest member.
  void broadcast();

  void reduce_finished() { gradients_.reduce_finished(master_.shards()); }

  /// Leaves the group's sums with every holder of each shard.
  void reduce() { gradients_.reduce(master_.shards()); }

  /// Adds this rank's terms of the squared gradient norm: the squares of the sums in the shard that
  /// it owns. A parameter that several model-parallel ranks hold is counted by one of them, chosen
  /// by their coordinates. Adds infinity if this rank has seen an overflow.
  void add_squares(const Coordinates& coordinates, kernels::ExactSum& squares) const;

  /// Returns the function that updates every copy held, given the factors of each parameter group.
  /// It may run in the middle of a recovery, when the group has no valid rank, so it does not use
  /// the group.
  std::function<void(std::span<const kernels::AdamWFactors>)> updater();

  /// The publish hook: gives every rank the parameters that the master weights define.
  void publish();

  /// See ReplicaOptimizer::gather().
  ParameterState gather(std::size_t slot) const;

 private:
  void arrange();
  ShardedState declare(const std::string& name, bool from_parameters);
  void update(std::size_t copy, std::span<const kernels::AdamWFactors> factors, bool write) const;

  Job& job_;
  Group group_;
  ParameterLayout layout_;
  const bool masters_in_parameters_;
  GradientSums gradients_;
  ParameterExchange exchange_;
  ShardedState master_;
  ShardedState exp_avg_;
  ShardedState exp_avg_sq_;
  std::vector<Registration> parameters_;
  // An update also writes this rank's part of the parameters. From then until the publish, this is
  // the generation whose shards defined that part.
  std::optional<Generation> written_in_;
  std::optional<Generation> arranged_in_;
};

}  // namespace regroup::optimizer
