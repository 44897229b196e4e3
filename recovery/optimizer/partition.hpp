#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "recovery/optimizer/gradients.hpp"
#include "recovery/optimizer/layout.hpp"
#include "recovery/optimizer/publisher.hpp"
#include "src/kernels/elements.hpp"
#include "src/kernels/exact_sum.hpp"

namespace regroup::optimizer {

/// The parameters that one group shares, dense or expert, with their gradients and sharded state.
/// It and its parts are for the job's thread.
class Partition {
 public:
  /// Declares state under `prefix`. `layout` must have elements.
  Partition(Job& job, const Group& group, const std::string& prefix, Layout layout,
            const OptimizerOptions& options);
  Partition(const Partition&) = delete;
  Partition& operator=(const Partition&) = delete;

  Gradients& gradients() noexcept { return gradients_; }

  /// Gives all the parameters of the group's oldest member.
  void broadcast();

  void reduce_finished() { gradients_.reduce_finished(master_.shards()); }

  /// Leaves the group's sums with every holder of each shard.
  void reduce();

  /// Adds the squared sums in the shard that this rank owns, for parameters that it answers for,
  /// given its tensor-parallel rank. Returns whether the others in that shard are finite.
  bool add_squares(int tensor_rank, kernels::ExactSum& squares) const;

  /// The update of every copy held, from factors for each parameter group. It asks nothing of the
  /// group when it runs, as that may be in the middle of a recovery.
  std::function<void(std::span<const kernels::AdamWFactors>)> updater();

  void publish();
  ParameterState gather(std::size_t slot) const;

 private:
  void arrange();
  ShardedState declare(const std::string& name, bool from_parameters);
  void update(std::size_t copy, std::span<const kernels::AdamWFactors> factors, bool write) const;

  Job& job_;
  Group group_;
  Layout layout_;
  const bool lodged_;  // The master weights lie in the parameters.
  Gradients gradients_;
  Publisher publisher_;
  ShardedState master_;
  ShardedState exp_avg_;
  ShardedState exp_avg_sq_;
  std::vector<Registration> parameters_;
  // Set from an update, which also wrote parameters by that generation's layout, to its publish.
  std::optional<Generation> written_in_;
  std::optional<Generation> arranged_in_;
};

}  // namespace regroup::optimizer
