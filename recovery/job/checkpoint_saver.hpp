#pragma once

#include "recovery/job/snapshotter.hpp"
#include "recovery/job/weight_watch.hpp"

namespace regroup {

/// Owns the member's Checkpointer and Snapshotter, and decides when a regular checkpoint is
/// written. Termination decides on emergency checkpoints. For the thread that holds the StateLock.
class CheckpointSaver {
 public:
  /// Opens the job's checkpoint folder, if it has one. Throws UsageError if that is not writable.
  CheckpointSaver(MemberRuntime& runtime, MemberSession& session,
                  ProgramDeclarations& declarations);

  /// Null if the member has no checkpoint folder.
  Checkpointer* checkpointer() { return checkpointer_ ? &*checkpointer_ : nullptr; }
  /// Like checkpointer(), but if the job has no folder, or another job has taken it, this moves to
  /// a new emergency folder in the working directory. Null if that fails.
  Checkpointer* emergency_checkpointer();
  Checkpointer* move_to_emergency_folder();
  /// Writes all that the member holds. If the job's folder refuses that, as a full disk does, the
  /// member writes to the emergency folder and moves there. Returns whether it has written its
  /// part.
  bool save_emergency(const protocol::View& view, protocol::Position position, bool may_write);
  /// Parts combine only in one folder. So if a peer has had to move with its part of this
  /// checkpoint, the member writes its own part there too.
  void follow_peers(const protocol::View& view, protocol::Position position);
  bool is_in_emergency_folder() const noexcept { return is_in_emergency_folder_; }
  StateHolder holder(const protocol::View& view) const { return declarations_.holder(view); }
  Snapshotter& snapshots() noexcept { return snapshots_; }
  WeightWatch& weights() noexcept { return weights_; }
  /// Whether the weights must not be saved, since they would push out the last good checkpoint. It
  /// logs that. With `is_collective`, all ranks call it.
  bool refuses_weights(bool is_collective);
  bool has_refused() const noexcept { return refused_step_ == runtime_.step(); }

  /// The highest run that has left a checkpoint in either tier.
  std::uint32_t last_run();
  /// Call it once the member has joined.
  void note_joined();
  /// For a job that has no folder and starts afresh. Names the emergency folder in which an earlier
  /// launch has saved, if any. Throws UsageError instead if Slurm has requeued the job.
  void recall_earlier_save() const;
  /// For a job that has a folder. If that has refused the last launch's checkpoint, this copies the
  /// checkpoint back from the emergency folder, or throws Terminated. A collective of the world. It
  /// must come before the job's claim, since the last claim is what names that launch.
  void fetch_earlier_save(const Group& world);

  /// The step whose checkpoint has this member's part for the current generation, or -1.
  std::int64_t saved_step() const noexcept { return saved_step_; }
  void set_saved_step(std::int64_t step) noexcept { saved_step_ = step; }

  /// Writes this rank's share of the committed state in the background, unless refuses_weights().
  /// It needs a folder.
  void save(const protocol::View& view, bool is_collective = true);
  /// A collective of the world, after a recovery. Returns whether any rank wants a checkpoint in
  /// the folder, and all can write one. It also tells newcomers what the others have found out
  /// about that folder.
  bool agree_on_saving(bool is_wanted, bool is_possible);
  /// A recovery has begun, and operations fail.
  void interrupt();
  /// Whether a writer may be copying parts between ranks.
  bool may_wait_for_peers();
  /// Whether the committed step is one of the periodic checkpoints.
  bool is_due() const { return is_periodic() && runtime_.step() % every_ == 0; }

  void begin_run(std::int64_t last_step) noexcept { last_step_ = last_step; }
  /// After an opening whose state is in no checkpoint yet. It is a collective of the world.
  void save_at_opening();
  /// At the end of a run. It is a collective of the world.
  void save_at_closing();

 private:
  bool is_periodic() const { return checkpointer_ && every_ > 0; }
  Checkpointer::Hooks hooks();
  void open(const std::filesystem::path& folder);
  std::filesystem::path emergency_folder() const;
  std::optional<checkpoint::Store> earlier_fallback() const;
  bool save_and_move(const protocol::View& view, protocol::Position position, bool may_write,
                     bool only_if_begun);

  MemberRuntime& runtime_;
  MemberSession& session_;
  ProgramDeclarations& declarations_;
  const std::int64_t every_ = runtime_.options.checkpoint_every;
  std::filesystem::path working_folder_;  ///< As it was when the member joined.
  WeightWatch weights_{runtime_, declarations_.table()};
  std::int64_t refused_step_ = -1;
  Snapshotter snapshots_{runtime_, session_, declarations_};
  std::optional<Checkpointer> checkpointer_;
  bool is_in_emergency_folder_ = false;
  std::int64_t saved_step_ = -1;
  std::int64_t last_step_ = 0;  ///< The argument of the latest Job::run().
  std::optional<std::chrono::steady_clock::time_point> closing_saved_at_;
};

}  // namespace regroup
