#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "recovery/optimizer/runs.hpp"
#include "regroup/cuda.hpp"
#include "src/base/posix.hpp"
#include "src/kernels/elements.hpp"

namespace regroup::optimizer {

/// The sums of a layout's gradients: first over this rank's microbatches, then over its group.
///
/// They lie in the caller's Parameter::gradient, if there is one and they are not fixed point.
///
/// The reductions that a step issues, and their order, are fixed by arrange() and by `bucketed`.
/// finish() only moves them earlier, so ranks need not agree on when they call it, or whether.
class Gradients {
 public:
  /// `layout` must outlive this.
  Gradients(const Layout& layout, Group group, const OptimizerOptions& options);

  /// A collective, in each generation before anything is reduced.
  void arrange();

  /// Of the sums' memory, the same on every rank.
  const Links& links() const noexcept { return links_; }

  /// Starts an attempt at a step. All of the group must pass the same `bucketed`.
  void begin(bool bucketed, kernels::FixedPoint format);

  /// Cancels reductions that are under way. The sums stay, for an update that a recovery runs.
  void cancel() noexcept { reductions_.clear(); }
  bool reducing() const noexcept { return !reductions_.empty(); }

  std::int64_t terms(std::size_t slot) const noexcept { return progress_[slot].terms; }
  bool finished(std::size_t slot) const noexcept { return progress_[slot].finished; }

  /// Whether some term on this rank did not fit the fixed-point format. Waits for the device.
  bool overflowed() const;

  void accumulate(std::size_t slot, ConstBuffer gradient);

  /// Makes a term of what the caller's gradient holds, and zeroes that, unless it is the sum
  /// itself.
  void collect(std::size_t slot);

  void finish(std::size_t slot) noexcept;

  /// Starts to reduce the buckets that are finished, and next in line.
  void reduce_finished(std::span<const Shard> shards);

  /// Reduces the rest. Afterwards each shard's owner has its sums.
  void reduce(std::span<const Shard> shards);

  /// Passes those sums on to the shard's other holders.
  void share(const ShardedState& state);

  /// Of `part`, which lies in the slot: float32, the caller's type, or int64 in exact mode.
  Buffer sums(const Slot& slot, Range part) const noexcept {
    return in_place_ ? part_of(slot.parameter.gradient, slot.range, part)
                     : sums_.slice(part.offset, part.count);
  }

  /// Of a run that follows links().
  Buffer sums(const Run& run) const noexcept {
    return sums(*run.slots.front(), run.slots.front()->range).slice(0, run.count);
  }

 private:
  struct Progress {
    std::int64_t terms = 0;
    bool finished = false;
  };

  /// Whole parameters.
  struct Bucket {
    std::size_t first_slot = 0;
    std::size_t end_slot = 0;
    std::vector<Run> runs = {};
  };

  void allocate(bool exact);
  Batch reduction(const Bucket& bucket, std::span<const Shard> shards);

  const Layout& layout_;
  Group group_;
  const bool in_place_;
  Mapping memory_;
  cuda::Array device_memory_;
  cuda::Array misfit_;  // In exact mode on a device, what `overflowed_` is on the host.
  Buffer sums_;
  Links links_;
  Bucket everything_;
  std::vector<Bucket> buckets_;  // The last parameters first, as a backward pass finishes them.

  bool bucketed_ = false;
  kernels::FixedPoint format_;
  bool overflowed_ = false;
  std::vector<Progress> progress_;
  std::size_t next_bucket_ = 0;
  std::size_t finished_from_ = 0;  // All slots from here on are finished.
  std::vector<Work> reductions_;   // Last, so that they end before their memory does.
};

}  // namespace regroup::optimizer
