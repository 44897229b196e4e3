#pragma once

#include <vector>

#include "recovery/optimizer/gradient_sums.hpp"
#include "recovery/optimizer/runs.hpp"

namespace regroup::optimizer {

/// Whether every rank of the group has a copy of every shard.
bool held_everywhere(std::span<const Shard> shards) noexcept;

/// Copies the values of a layout's parameters between the ranks of a group, in their own types: a
/// broadcast when the job starts, and a gather after each update. Use it from the job's thread.
///
/// It works in place where it can. Otherwise it stages the parameters in the memory of the gradient
/// sums, which is unused between an update and the next attempt at a step.
class ParameterExchange {
 public:
  /// `layout` and `gradients` must outlive this.
  ParameterExchange(const ParameterLayout& layout, Group group, const GradientSums& gradients);

  /// The parameters' memory in this process, with adjacent parameters merged into one buffer.
  std::vector<Buffer> memory() const;

  /// Works out which parameters travel together. It is a collective of the group. Call it once in
  /// each generation, after GradientSums::arrange() and before broadcast() or all_gather().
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
  template <class Visit>
  void for_each_staged(const Run& run, Visit visit) const;
  Buffer staging(const Run& run) const noexcept;
  void run_and_confirm(Batch& batch) const;

  const ParameterLayout& layout_;
  Group group_;
  const GradientSums& gradients_;
  // Runs for staging: each has parameters of one type, whose sums are contiguous.
  std::vector<Run> packed_;
  // Runs for a gather that may write straight into the parameters.
  std::vector<Run> direct_;
};

}  // namespace regroup::optimizer
