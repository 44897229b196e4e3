#pragma once

#include <algorithm>
#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "recovery/job/replica_ring.hpp"
#include "recovery/job/step_ledger.hpp"
#include "recovery/protocol/messages.hpp"

namespace regroup {

/// What a call of the body is for. Only `plain`, `audited` and `last` can commit.
enum class Run : std::uint8_t {
  plain,
  ahead,      ///< An audit computes the neighbour's share first, so that the real run is last.
  audited,    ///< The real run of that audit.
  again,      ///< The rank's own share, once more.
  neighbour,  ///< After an alarm that has come twice.
  third,
  last,  ///< After a verdict.
};

/// What this rank's program has handed in during one run. Autograd's threads may write the atomics.
struct RunNotes {
  std::optional<std::string> alarm;
  std::optional<std::string> skip;
  bool is_programs_call = false;  ///< The alarm or the skip is not an optimizer's.
  std::atomic<std::uint64_t> digest = 0;
  std::atomic<bool> is_non_finite = false;
};

/// The runs of one attempt at a step, and what they have shown. Apart from this rank's own digests,
/// it is the same on all ranks. A real fault ends it.
struct Trial {
  struct Alarm {
    std::string reason;
    bool is_programs_call = false;
    Rank suspect = -1;        ///< The only rank whose own values were not finite, if there is one.
    int replica = -1;         ///< Likewise the only replica, once the alarm has come twice.
    bool has_spread = false;  ///< Another replica's values were not finite in a later run.
  };

  struct Skip {
    protocol::Verdict::Kind kind;
    std::string evidence;
    bool drops_updates = false;
  };

  const ReplicaRing& ring() const noexcept { return *replicas; }
  bool is_replaying() const noexcept {
    return run != Run::plain && run != Run::audited && run != Run::last;
  }

  /// Whether the step has a microbatch of `ranges`.
  bool is_among(const std::vector<MicrobatchRange>& ranges) const {
    return std::ranges::any_of(ranges, [this](MicrobatchRange each) {
      return each.begin < microbatches.end && microbatches.begin < each.end;
    });
  }

  /// A run that should have been good is not. Counts that, and says whether the runs may begin
  /// anew.
  bool may_restart() noexcept { return restarts++ <= 2; }

  /// Has the body called again, by a StepAborted that trips no latch.
  [[noreturn]] void run_again(Run next) {
    next_run = next;
    throw StepAborted({Cause::arithmetic, generation, MemberId::none, -1,
                       "the step is computed again, to check its arithmetic"});
  }

  std::int64_t step = 0;
  MicrobatchRange microbatches;
  Generation generation = 0;
  const ReplicaRing* replicas = nullptr;
  bool is_audit_due = false;
  Run run = Run::plain;
  std::optional<Run> next_run;

  Runs runs;
  Exchanges again;  ///< What this rank has exchanged within its replica in these two runs.
  Exchanges third;
  std::optional<Alarm> alarm;
  std::optional<Skip> skip;
  std::vector<std::uint64_t> expected;  ///< Each replica's digest in Run::last, if known.
  /// A replica whose real pass differed from the replays of it, and the digest of that pass.
  std::optional<std::pair<int, std::uint64_t>> odd_pass;
  std::vector<MicrobatchRange> bad;  ///< For the ledger.
  int restarts = 0;
  bool is_clean = false;
  bool had_wrong_sums = false;
};

}  // namespace regroup
