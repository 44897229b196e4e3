#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "recovery/optimizer/runs.hpp"
#include "regroup/detail/step_checks.hpp"

namespace regroup::optimizer {

/// The sums of the gradients of a layout's parameters: first over this rank's microbatches, and
/// then over its group. Use it from the job's thread.
///
/// The sums are *in place*, in the caller's Parameter::gradient, if that is given and the mode is
/// not exact. Otherwise they lie in one array that this object allocates.
///
/// Which reductions a step issues, and in which order, depends only on arrange() and on `bucketed`.
/// finish() only lets them start earlier, so ranks need not agree on when they call it, or whether.
class GradientSums {
 public:
  /// `layout` must outlive this.
  GradientSums(const ParameterLayout& layout, Group group, const OptimizerOptions& options);

  /// Works out which sums are contiguous on every rank. It is a collective of the group, to be
  /// called once in each generation, before anything is reduced.
  void arrange();

  /// The adjacency of the sums' memory. It is the same on every rank.
  const Adjacency& adjacency() const noexcept { return adjacency_; }

  /// Starts an attempt at a step. With `bucketed`, the sums are reduced bucket by bucket, and
  /// otherwise all at once. All ranks of the group must pass the same value.
  /// With `checks`, which is for exact mode, the attempt keeps a balance().
  void begin(bool bucketed, kernels::FixedPoint format, const detail::StepChecks* checks);

  /// After reduce(). See detail::StepChecks::check_reduction().
  std::uint64_t balance() const noexcept { return balance_; }

  /// Cancels reductions that are under way. The sums are kept, because a recovery may decide to
  /// commit the step, and then runs its update.
  void cancel() noexcept { reductions_.clear(); }
  bool reducing() const noexcept { return !reductions_.empty(); }

  /// How many terms the slot has had in this attempt.
  std::int64_t terms(std::size_t slot) const noexcept { return progress_[slot].terms; }
  bool finished(std::size_t slot) const noexcept { return progress_[slot].finished; }

  /// In exact mode, one int64 that is not 0 if some term on this rank did not fit the fixed-point
  /// format. Otherwise it is empty.
  ConstBuffer overflow() const noexcept { return overflow_.values; }
  /// Reads overflow(), and so waits for the device.
  bool overflowed() const;

  void accumulate(std::size_t slot, ConstBuffer gradient);

  /// Accumulates the slot's Parameter::gradient as one term, and zeroes that buffer. Does nothing
  /// if the sums are in place.
  void collect(std::size_t slot);

  /// Notes that the slot gets no more terms in this attempt.
  void finish(std::size_t slot) noexcept;

  /// Starts to reduce the next buckets, in their fixed order, as long as they are finished.
  void reduce_finished(std::span<const Shard> shards);

  /// Reduces all that is left. Afterwards every holder of a shard has the group's sums for it.
  void reduce(std::span<const Shard> shards);

  /// The sums for `part`, which lies in the slot. They are int64 in exact mode, of the caller's
  /// type if they are in place, and otherwise float32.
  Buffer sums(const Slot& slot, Range part) const noexcept {
    return in_place_ ? part_of(slot.parameter.gradient, slot.range, part)
                     : sums_.values.slice(part.begin, part.size());
  }

  Buffer sums(const Slot& slot) const noexcept { return sums(slot, slot.range); }

  /// The sums for a run that is contiguous by adjacency().
  Buffer sums(const Run& run) const noexcept {
    return sums(*run.slots.front()).slice(0, run.count);
  }

 private:
  struct SlotProgress {
    std::int64_t terms = 0;
    bool finished = false;
  };

  /// Consecutive slots that are reduced in one batch.
  struct Bucket {
    std::size_t first_slot = 0;
    std::size_t end_slot = 0;
    std::vector<Run> runs = {};
  };

  std::vector<detail::ShardedBuffer> buffers_of(const Bucket& bucket,
                                                std::span<const Shard> shards) const;
  Batch reduction(const Bucket& bucket, std::span<const Shard> shards);

  const ParameterLayout& layout_;
  Group group_;
  const bool in_place_;
  device::Allocation sums_;      // Empty if the sums are in place.
  device::Allocation overflow_;  // The kernels set its first four bytes.
  Adjacency adjacency_;
  Bucket everything_;
  std::vector<Bucket> buckets_;  // The last parameters first, as a backward pass finishes them.

  bool bucketed_ = false;
  kernels::FixedPoint format_;
  const detail::StepChecks* checks_ = nullptr;
  std::uint64_t balance_ = 0;
  std::vector<SlotProgress> progress_;
  std::size_t next_bucket_ = 0;
  std::size_t finished_from_ = 0;  // All slots from here on are finished.
  std::vector<Work> reductions_;   // Declared last, so that they end before `sums_` is freed.
};

}  // namespace regroup::optimizer
