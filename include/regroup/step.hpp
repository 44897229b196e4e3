#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "regroup/buffer.hpp"
#include "regroup/export.h"

namespace regroup {

namespace detail {
struct StepState;
}

/// A microbatch's number in the whole run, from 0. It depends on no rank or world size, so data and
/// dropout keyed by it survive a resize.
using MicrobatchId = std::int64_t;

/// Pads a rank's share of the batch when all ranks must run equally many microbatches. For this id,
/// take part in the collectives with no samples.
inline constexpr MicrobatchId no_microbatch = -1;

/// The microbatches from `begin` up to, but without, `end`.
struct MicrobatchRange {
  MicrobatchId begin = 0;
  MicrobatchId end = 0;
};

/// The global batch, which no resize changes.
struct Batching {
  int microbatches = 1;  ///< In each step, over all data-parallel ranks; at most 2^20.
  std::uint64_t seed = 0;
  /// If set, gives a step's microbatches from the number consumed before it, for a batch-size ramp.
  /// It must be a pure function, with values from 1 to `microbatches`.
  std::function<int(std::int64_t consumed)> ramp = {};
};

/// One attempt at an optimizer step. It is valid while the body that receives it runs, and only on
/// the body's thread.
///
/// The body computes, and only reads protected state, up to its commit point: its call of commit(),
/// or else its end. There the ranks vote. Then every survivor runs the update, or none does. The
/// update is the rest of the body, and what the body has handed to on_update() and on_commit().
/// Those functions may run after the body has returned, so they must own what they capture from the
/// body.
class REGROUP_API Step {
 public:
  explicit Step(detail::StepState& state) noexcept : state_(state) {}
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  /// Steps are numbered from 1.
  std::int64_t number() const noexcept;

  /// This data-parallel rank's share of the global batch, possibly none. With ep > 1 it is padded
  /// with no_microbatch to the same length on every rank.
  std::span<const MicrobatchId> microbatches() const noexcept;

  /// The size of this step's global batch.
  int global_microbatches() const noexcept;

  /// A seed that depends on Batching::seed and `id` alone.
  std::uint64_t seed(MicrobatchId id) const noexcept;

  /// The commit point. The ranks vote now, and it returns only if every survivor commits the step.
  /// If a fault cuts the vote short, it waits until the job has decided. If the step is not
  /// committed, it throws StepAborted, which the body must let pass. A second call does nothing.
  ///
  /// Before it returns, it runs what on_update() has been given so far. The rest of the body is
  /// part of the update too, and on_update()'s rules hold there.
  void commit();

  /// Whether the body is past its commit point.
  bool committed() const noexcept;

  /// Adds a change to protected state. It must be purely local, so that a survivor can always
  /// finish it: operations throw UsageError inside it, and an exception from it ends this member.
  void on_update(std::function<void()> update);

  /// Adds a function that runs once after the updates, also when a recovery rolls the step forward.
  /// Logging belongs here. It may not communicate either.
  void on_commit(std::function<void()> committed);

  // Wrong arithmetic and bad data. Call the next three on any rank, before the commit point.

  /// Makes every rank skip the step. It commits, and its microbatches count as consumed, but no
  /// function that was given to on_update() runs.
  void skip(std::string_view reason);

  /// Says that a result looks wrong. The job calls the body again, also with the shares of other
  /// ranks, to find out why. It then commits a good result, evicts a device, or skips the step.
  void alarm(std::string_view reason);

  /// For a program without ReplicaOptimizer: takes gradients before they are reduced. It raises an
  /// alarm if one is not finite, and gives replays and audits something to compare. It reads device
  /// memory through the host. Only an injected fault writes `gradients`.
  void check(Buffer gradients);

  /// After commit(): whether the step is skipped. The rest of the body must then change no weight.
  bool skipped() const noexcept;

  /// Whether this call of the body is only for comparison, and will not get past its commit point.
  bool replaying() const noexcept;

 private:
  detail::StepState& state_;
};

}  // namespace regroup
