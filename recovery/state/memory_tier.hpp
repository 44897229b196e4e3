#pragma once

#include <atomic>
#include <chrono>

#include "recovery/state/part_copier.hpp"
#include "recovery/state/parts.hpp"
#include "regroup/options.hpp"
#include "src/checkpoint/memory_server.hpp"

namespace regroup {

/// A member's checkpoints in memory, which the code calls snapshots. Its launcher holds each part
/// too. So does a second rank, if the job has several hosts or no launcher.
///
/// A snapshot is written in the background, and the votes of the following steps tell when all
/// ranks have finished. Only then is the one before it freed. For the job's thread.
class MemoryTier {
 public:
  /// What a rank says in each vote. The job acts on the greatest.
  enum class Readiness : std::uint8_t {
    due,
    early,      ///< The next snapshot would cost more than its share of the time.
    overdrawn,  ///< So early that not even the start of a call gets one.
    failed,     ///< The rank has no part in the snapshot that is under way.
    writing,
  };

  /// `world` is for the job's thread, and `copies` for the PartCopier. `writing` is a failpoint,
  /// half way through a part.
  MemoryTier(const Options& options, Group world, Group copies,
             std::function<void(std::int64_t step)> writing);
  ~MemoryTier() { drain(); }

  Readiness readiness();
  /// Takes the greatest readiness of a vote, and completes the snapshot that is under way if it
  /// can.
  void note_vote(Readiness all);

  // These two are collectives of the world.

  /// Copies this rank's share of the state, and writes it in the background. If some host is short
  /// of memory, it warns and does nothing. Throws StepAborted if the state is damaged.
  void begin(const StateHolder& holder, protocol::Position position);
  /// Waits for the snapshot that is under way, if any.
  void finish();

  /// No snapshot is taken of a state for which `veto`, a collective of the world, returns true.
  void set_veto(std::function<bool()> veto) { veto_ = std::move(veto); }
  /// Makes the next snapshot due now.
  void hurry() { due_ = Clock::now(); }
  /// Keeps the newest snapshot of `step` or earlier, beside the best.
  void pin(std::int64_t step) noexcept { pinned_step_ = step; }

  /// Gives up the snapshot that is under way. Call it once operations fail.
  void interrupt();
  bool is_writing() { return !writer_.drain(Duration::zero()); }
  /// Waits until this member's part is written, and copied.
  void drain() { writer_.drain(options_.op_timeout); }

  /// The newest snapshot that this member knows to be complete.
  const std::optional<checkpoint::Id>& best() const noexcept { return best_; }
  bool has_launcher() const { return client_.is_served(); }

  /// The files of this member, and after fetch() those of its launcher too.
  const checkpoint::Store& store() const noexcept { return store_; }
  checkpoint::MemoryStorage& storage() noexcept { return storage_; }
  void fetch() { client_.fetch(storage_); }

 private:
  using Clock = std::chrono::steady_clock;

  std::uint64_t shortage(const StateHolder& holder, bool makes_copies) const;

  const Options& options_;
  const Group world_;
  const checkpoint::MemoryClient client_;
  checkpoint::MemoryStorage storage_;
  const checkpoint::Store store_{checkpoint::MemoryStorage::root, storage_};
  PartCopier copier_;
  std::function<bool()> veto_ = [] { return false; };
  std::atomic<bool> has_failed_ = false;  ///< Set by the writer's thread.
  checkpoint::BackgroundWriter writer_;

  std::optional<checkpoint::Id> pending_;
  std::optional<checkpoint::Id> best_;
  std::int64_t pinned_step_ = -1;
  checkpoint::Part share_;  ///< The sizes of the latest share.
  bool has_warned_ = false;

  Duration pause_{};     ///< How long the pending snapshot has held up the training.
  Duration interval_{};  ///< What the last snapshot has added to `due_`.
  Clock::time_point due_{};
};

}  // namespace regroup
