#pragma once

// What the C++ and the PyTorch ReplicaOptimizer share: everything between a microbatch's gradient
// and the update rule, AdamW's kernel, and the gather of the updated parameters. It is exported for
// the language bindings. Like all of `detail`, it may change in any release.
//
// Nothing here keeps state between calls. Collectives throw as Group's operations do.

#include <cstddef>
#include <span>
#include <vector>

#include "regroup/group.hpp"
#include "regroup/mesh.hpp"
#include "regroup/state.hpp"

namespace regroup::detail {

/// How exact mode turns the gradient terms of one step into 64-bit integers, whose sum does not
/// depend on the order of addition.
struct REGROUP_API FixedPointFormat {
  /// For a step with `microbatches` in all, in which an element takes up to `terms_per_microbatch`
  /// terms for each. Terms are divided by `loss_scale` before they are rounded. An optimizer that
  /// removes its loss scale after rounding passes 1.
  FixedPointFormat(const Mesh& mesh, int microbatches, int terms_per_microbatch, int fraction_bits,
                   double loss_scale);

  /// Rounds float32 or bfloat16 `terms`, and adds them to int64 `sums` in the same kind of memory.
  /// Returns false if a term was not finite or was too large. Complete on return.
  [[nodiscard]] bool accumulate(ConstBuffer terms, Buffer sums) const;

  double multiplier;  ///< A term is multiplied by this, and rounded to nearest.
  double limit;       ///< No sum can wrap if every multiplied term is below this in magnitude.
};

/// Contiguous memory for elements of a sharded array, in which the shards' owners follow each other
/// in rank order. One reduce_scatter or all_gather can cover such memory in place.
struct REGROUP_API ShardedBuffer {
  /// For `values` that hold consecutive elements of the array, from `offset` on.
  static ShardedBuffer of(Buffer values, std::size_t offset, std::span<const Shard> shards);

  /// The elements that `owner` owns.
  Buffer block_of(Rank owner) const;

  Buffer whole;
  std::vector<std::size_t> counts;  ///< How many elements each rank of the group owns.
};

// Each of these three returns a batch of `group`, which every rank of the group must then run.

/// Sums `buffers` over the group. Each rank gets the sums of the elements that it owns.
REGROUP_API Batch reduce_to_owners(const Group& group, std::span<const ShardedBuffer> buffers);

/// Copies each owner's elements to the other holders of its shard.
REGROUP_API Batch send_to_holders(const Group& group, std::span<const ShardedBuffer> buffers,
                                  std::span<const Shard> shards);

/// Copies each owner's elements to every rank.
REGROUP_API Batch gather_from_owners(const Group& group, std::span<const ShardedBuffer> buffers);

/// Elements of an array from `offset` on: float32, bfloat16 or int64.
struct ArrayPart {
  std::size_t offset = 0;
  ConstBuffer values;
};

/// The loss and the gradient of a whole step. It is the same on every rank.
struct StepSummary {
  double loss = 0;           ///< The mean over the step's microbatches.
  double gradient_norm = 0;  ///< Before clipping. Infinite if the step is skipped.
  bool skipped = false;      ///< The norm is not finite, so the step must not update anything.
  double scale = 0;          ///< Turns a summed gradient into the clipped mean gradient.
};

/// Adds up the `squares` of the summed gradients, and the `losses`, of all ranks of `world`, in one
/// all_reduce. Each sum is rounded only once, so no bit depends on which rank had which term. A
/// rank that has seen an overflow passes an infinite square.
///
/// The squares of `sums`, which share a location, are added to `squares`: on a device in one
/// launch, with one wait. `scale` turns a summed gradient into the mean gradient. A `max_norm` of 0
/// does not clip.
REGROUP_API StepSummary summarize_step(const Group& world, std::span<const double> squares,
                                       std::span<const ArrayPart> sums,
                                       std::span<const double> losses, int microbatches,
                                       double scale, double max_norm);

/// The settings of one update, as torch.optim.AdamW has them.
struct AdamWStep {
  double lr = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;
  double number = 1;          ///< Of this update, from 1.
  double gradient_scale = 1;  ///< Turns a sum of gradients into the gradient.
};

/// Updates three float32 arrays in one pass, wherever `sums` has a part. All share a location.
REGROUP_API void apply_adamw(const AdamWStep& step, std::span<const ArrayPart> sums, Buffer master,
                             Buffer exp_avg, Buffer exp_avg_sq);

}  // namespace regroup::detail
