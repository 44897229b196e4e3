#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "regroup/state.hpp"

namespace regroup::detail {

/// The job's checks for wrong arithmetic, as the optimizers and the language bindings use them. It
/// is not part of the API. Job::checks() gives it, and it lives as long as the job.
///
/// A *run* is one call of a step's body. An attempt at a step has one run, unless an alarm or an
/// audit needs more. A *replica* is the set of ranks that compute one share of the batch together.
///
/// It is for the training thread. The functions for gradients may also be called from other
/// threads, while the training thread waits for a backward pass.
class StepChecks {
 public:
  /// What a framework's layer does differently from a plain program. All ranks give the same flags.
  struct Framework {
    bool audits_passes = false;  ///< It calls audit(), so no audit calls the body again.
    bool keeps_updates = false;  ///< It holds its optimizers back itself in a skipped step.
    std::string platform;        ///< Ranks with different texts need not compute the same bits.
  };

  /// Repeats one pass of the replica that is `shift` places on. It returns the digest of the
  /// gradients, or nothing if it cannot repeat that pass.
  using Repeat = std::function<std::optional<std::uint64_t>(int shift)>;

  virtual void set_framework(Framework framework) = 0;
  /// `are_finite` tests this rank's trained weights. The job saves none that have ceased to be.
  /// `states` names the protected states that hold them, for a save that cannot call the program.
  virtual Registration watch_weights(const std::vector<std::string>& states,
                                     std::function<bool()> are_finite) = 0;
  /// `describe` gives a line for each value of the program's that its gradients may depend on: a
  /// name, a tab, and a digest. A member that lacks a line of all older ones is not blamed.
  virtual Registration watch_program(std::function<std::string()> describe) = 0;

  // This run.

  /// Counts all of this member's runs.
  virtual std::uint64_t run_count() const noexcept = 0;
  /// The run computes the share of the replica that is this many places on.
  virtual int shift() const noexcept = 0;
  /// Whether the ranks have agreed to skip the step.
  virtual bool is_skipping() const noexcept = 0;
  /// Whether the ranks compare this run's digests, and have not done so yet.
  virtual bool wants_digests() const noexcept = 0;
  /// Whether that is for an audit. An optimizer then calls examine(), so that the rest of the body
  /// runs only once.
  virtual bool is_auditing() const noexcept = 0;
  /// Whether a passing fault has gone unattributed, so that it pays to scan every gradient.
  virtual bool scans_every_gradient() const noexcept = 0;
  /// Whether an injected fault spoils this member's next gradient.
  virtual bool miscomputes() const noexcept = 0;

  // Gradients, before they are reduced.

  /// Does all that the functions above ask for. An injected fault is written to `gradient`.
  virtual void inspect(Buffer gradient) = 0;
  /// Likewise, but it returns `gradient` or a spoiled copy, which lasts until the next call.
  virtual ConstBuffer inspected(ConstBuffer gradient) = 0;
  /// Notes that a value which this rank has computed by itself is not finite.
  virtual void note_own_non_finite() noexcept = 0;

  // Alarms.

  /// Raises an alarm that rides on the vote.
  virtual void alarm(std::string_view reason) = 0;
  /// Takes the step's loss and gradient norm, which must be the same on all ranks. Raises an alarm
  /// and returns true if either is a spike.
  virtual bool observe(double loss, double gradient_norm) = 0;

  // Collectives of the world. They throw StepAborted if the body must run again.

  /// Deals with alarms and digests now, and not at the vote.
  virtual void examine() = 0;
  /// Whether this run must call audit() before its vote. It is the same on all ranks.
  virtual bool is_audit_due() const noexcept = 0;
  /// `own` is the digest of the pass that this rank offers, if it can offer one.
  virtual void audit(std::optional<std::uint64_t> own, const Repeat& repeat) = 0;
  /// In exact mode, after the reduction of a run that wants_digests(). `balance` is the
  /// checksum_of() this rank's own sums before it, less that of the reduced sums that it owns.
  virtual void check_reduction(std::uint64_t balance) = 0;
  /// Returns the `bytes` of the rank that has this rank's place, `shift` replicas on.
  virtual std::string exchange(std::string_view bytes, int shift) = 0;

  /// The digest of some memory. Digests of several are added up, so their order does not matter.
  virtual std::uint64_t digest_of(ConstBuffer values) const = 0;
  /// For the int64 elements of an array from `offset` on. It is linear, modulo 2^64.
  virtual std::uint64_t checksum_of(ConstBuffer sums, std::size_t offset) const = 0;
  virtual bool are_finite(ConstBuffer values) const = 0;

 protected:
  ~StepChecks() = default;
};

}  // namespace regroup::detail
