#pragma once

#include <vector>

#include "recovery/optimizer/gradients.hpp"
#include "recovery/optimizer/runs.hpp"

namespace regroup::optimizer {

/// Whether every rank of the group has a copy of every shard.
bool held_everywhere(std::span<const Shard> shards) noexcept;

/// Moves a layout's parameters between the ranks of a group, in their own types.
///
/// It works in place where it can. Otherwise it stages the parameters in the memory of the gradient
/// sums, which are dead between an update and the next attempt.
class Publisher {
 public:
  /// `layout` and `gradients` must outlive this.
  Publisher(const Layout& layout, Group group, const Gradients& gradients);

  /// The parameters' memory, in as few buffers as it takes.
  std::vector<Buffer> memory() const;

  /// A collective, in each generation before the two below, and after Gradients::arrange().
  void arrange();

  /// Gives every rank the parameters of `root`. A fault leaves them as they were.
  void broadcast(Rank root) const;

  struct Mode {
    /// A fault must leave the parameters as they were.
    bool keep_on_fault = false;
    /// Nothing may write the parameters in the shards that this rank has a copy of.
    bool keep_copies = false;
  };

  /// Gives every rank the parameters that each shard's owner has.
  void all_gather(std::span<const Shard> shards, Mode mode) const;

 private:
  Buffer staging(const Run& run) const noexcept;
  void run_for_certain(Batch& batch) const;

  const Layout& layout_;
  Group group_;
  const Gradients& gradients_;
  std::vector<Run> packed_;  // Each is of one type, and contiguous in the sums' memory.
  std::vector<Run> direct_;  // Those that are gathered when nothing must be kept.
};

}  // namespace regroup::optimizer
