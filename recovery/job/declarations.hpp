#pragma once

#include "recovery/job/hook_list.hpp"
#include "recovery/job/session.hpp"
#include "recovery/job/step_ledger.hpp"
#include "regroup/job.hpp"

namespace regroup {

/// What the program has declared: its mesh, protected state, batching, settings and hooks. Most
/// declarations are frozen at the first step, and the coordinator then compares them with those of
/// the other members. For the training thread; the SaveWatchdog reads them under the StateLock.
class ProgramDeclarations {
 public:
  /// The job's own protected state, which checkpoints store.
  struct Counters {
    std::int64_t consumed = 0;  ///< The microbatches of all committed steps.
    /// The sections since the step. Only a checkpoint whose name has no stage holds a value here.
    std::int64_t section = 0;
  };

  /// `before_release` runs when the program destroys a Registration of state, before the state
  /// goes.
  ProgramDeclarations(MemberRuntime& runtime, MemberSession& session,
                      std::function<void()> before_release);

  // Declaring. These implement functions of Job, and throw UsageError.

  Group group(std::vector<Rank> ranks);
  std::shared_ptr<StateEntry> declare(StateEntry entry, const Group& group);
  void set_batching(Batching batching);
  void limit_world_size(int ranks);
  void allow_resize_by_restart(int least, int most);
  void allow_communication_in_updates();
  void start_after(std::int64_t step);
  Registration on_reshard(Job::Reshard hook);
  void require_same(std::string_view name, std::string value);
  void require_unfrozen(const char* what) const;

  /// Returns false if `shape` is the declared one. Throws if it is too late to declare another.
  bool is_new_shape(const MeshShape& shape) const;
  void set_shape(const MeshShape& shape) { declaration_.shape = shape; }
  /// Records the model coordinates of the member's current rank, which the member keeps for life.
  void fix_model_coords() {
    declaration_.model_coords = protocol::model_coords_of(session_.mesh(), runtime_.rank);
  }
  void fix_initial_rank() { declaration_.initial_rank = runtime_.rank; }

  /// Adds the job's own state, and sends the declaration to the coordinator. Later calls do
  /// nothing.
  void freeze();
  /// On rank 0, warns if the current view puts all copies of some state on one host.
  void warn_of_host_loss_risk();

  // What has been declared.

  const protocol::Declaration& declaration() const noexcept { return declaration_; }
  bool is_frozen() const noexcept { return declaration_.complete; }
  const Batching& batching() const noexcept { return batching_; }
  int world_limit() const noexcept { return world_limit_; }
  int least_restart_size() const noexcept { return least_restart_size_; }
  bool updates_communicate() const noexcept { return updates_communicate_; }
  std::int64_t first_step() const noexcept { return first_step_; }  ///< See Job::start_after().
  /// Empty if the program has no such hook.
  Job::Reshard reshard_hook() const {
    const std::shared_ptr<Job::Reshard> hook = reshard_.lock();
    return hook ? *hook : nullptr;
  }
  StateHolder holder(const protocol::View& view) {
    return {table_, view, runtime_.member, declaration_.coords()};
  }
  StateTable& table() noexcept { return table_; }
  Counters& counters() noexcept { return counters_; }
  /// Throws StepAborted if the counters are damaged, so that no step is laid out from them.
  void verify_counters() {
    if (!counters_entry_->held(0)->verify()) table_.raise_damage();
  }
  StepLedger& ledger() noexcept { return ledger_; }
  bool is_counters(const StateEntry& entry) const {
    return &entry == counters_entry_.get() || ledger_.is_in(entry);
  }

  /// Whether the program has destroyed frozen state or a publish hook, so that its steps are over.
  bool is_retired() const {
    return is_frozen() && (table_.retired() || (!is_failing_ && on_publish.any_dropped()));
  }
  /// Whether the member holds the job's state, and the program still has the memory for it.
  bool has_state() const { return runtime_.machine.holds_state() && !is_retired(); }
  /// Says that the program is leaving for an error. Unwinding may have destroyed its publish hooks,
  /// but the member can still donate its state. Returns false if this was said before.
  bool begin_failing() noexcept { return !std::exchange(is_failing_, true); }

  /// Implements Job::report_damage(). Any thread.
  void report_damage(ConstBuffer memory, std::string_view reason);

  // Hooks.

  /// Puts the saved copies of rewound and per-rank state back into the program's memory. If those
  /// copies were all good, it runs the restore hooks.
  void restore_state();
  void run_restore_hooks();
  /// For hooks that run while the member's state is whole. Peers may depend on that state, so an
  /// exception must not cut a recovery short. The first is kept for rethrow_hook_failure().
  void run_deferring_failure(const char* where, const std::function<void()>& hooks);
  void rethrow_hook_failure();

  HookList<> on_start;
  HookList<> on_publish;
  HookList<> after_update;
  HookList<> after_restore;
  HookList<const Fault&> before_recovery;
  HookList<const Recovery&> after_recovery;

 private:
  void raise_damage();

  MemberRuntime& runtime_;
  MemberSession& session_;
  protocol::Declaration declaration_;
  Batching batching_;
  int world_limit_ = 0;                        ///< 0 for none.
  std::optional<std::string> host_loss_risk_;  ///< The risk that the last warning described.
  std::atomic<bool> is_restoring_ = false;     ///< The restore hooks are running.
  bool is_failing_ = false;
  int least_restart_size_ = 0;
  bool updates_communicate_ = false;
  std::int64_t first_step_ = 0;
  std::weak_ptr<Job::Reshard> reshard_;
  std::exception_ptr hook_failure_;

  Counters counters_;
  std::shared_ptr<StateEntry> counters_entry_;
  StepLedger ledger_;
  std::uint8_t stable_id_marker_ = 0;
  std::vector<std::shared_ptr<StateEntry>> stable_id_markers_;
  /// Destroyed before the job's own entries above, so that their release calls nothing back.
  StateTable table_;
};

}  // namespace regroup
