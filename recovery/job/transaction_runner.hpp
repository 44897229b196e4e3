#pragma once

#include "recovery/job/auditor.hpp"
#include "recovery/job/copy_checker.hpp"
#include "recovery/job/termination.hpp"

namespace regroup {

/// What the public Step reads and writes.
struct detail::StepState {
  std::int64_t number = 0;
  int global_microbatches = 0;
  std::uint64_t seed = 0;
  std::vector<MicrobatchId> microbatches;
  std::function<void()> commit;                ///< Implements Step::commit().
  std::vector<std::function<void()>> updates;  ///< From Step::on_update().
  std::vector<std::function<void()>> commits;  ///< From Step::on_commit().
  bool committed = false;
  Auditor* auditor = nullptr;  ///< Null in a section.
};

/// Runs the member's transactions through their four stages: compute, vote, update and publish.
/// A transaction is a step, a section, or the opening or closing of one of the program's calls.
///
/// It is for the training thread, under the StateLock. It releases that lock while a body computes.
class TransactionRunner {
 public:
  using Body = std::function<void(Step&)>;
  /// Called when a fault cuts the vote inside Step::commit() short. It runs the recovery until the
  /// machine is no longer in doubt, and returns whether that recovery is still under way.
  using AwaitVerdict = std::function<bool(const StepAborted&)>;

  TransactionRunner(MemberRuntime& runtime, MemberSession& session,
                    ProgramDeclarations& declarations, WriteTracker& writes, CheckpointSaver& saver,
                    Termination& termination, AwaitVerdict await_verdict)
      : runtime_(runtime),
        session_(session),
        declarations_(declarations),
        writes_(writes),
        saver_(saver),
        termination_(termination),
        await_verdict_(std::move(await_verdict)) {}

  /// Carries out Task::compute and Task::vote.
  void compute(const Body& body);
  /// Carries out Task::update. With `in_recovery`, a recovery rolls the transaction forward.
  void update(bool in_recovery);
  /// Carries out Task::publish, which follows a step, an opening, or the job's first load.
  void publish();

  /// Undoes the machine's transaction. Returns true if there was one, and rewound and per-rank
  /// state are back as they were at the last commit.
  bool undo();
  void forget_attempt() { attempt_ = {}; }
  /// Call it when a recovery has installed a new view.
  void note_recovery() { checker_.note_recovery(machine_.is_stale()); }

  Auditor& auditor() noexcept { return auditor_; }

  /// Throws StepAborted if a fault has cut short an update that communicates. The next recovery
  /// then rolls back.
  void refuse_torn_state();

  /// Derives data from the committed state. It may communicate. Unless it `waits` for the device,
  /// the next vote does.
  void run_publish_hooks(bool waits = true);
  /// Waits until the device has done all the work that was queued on it, or a fault comes.
  void drain_device();

 private:
  using Task = protocol::MemberMachine::Task;
  using Kind = protocol::MemberMachine::Transaction::Kind;

  /// One attempt at a transaction, from the start of its body until it is published or discarded.
  struct Attempt {
    std::optional<Kind> kind;
    bool has_state = false;  ///< The vote covers protected state.
    MicrobatchId first_microbatch = 0;
    detail::StepState step = {};
    std::size_t next_update = 0;                  ///< An index into `step.updates`.
    std::exception_ptr commit_failure = nullptr;  ///< What Step::commit() has thrown.
    // From the vote:
    bool compare_next = false;  ///< Some rank wants the copies compared before the next step.
    bool is_unsaved = false;    ///< Some rank's state differs from what it has last saved.
    std::int32_t snapshot_readiness = 0;
    bool wants_snapshot = false;
  };

  void order_state_after_operations();
  void check_opening();
  void begin_step();
  void begin_run();
  void run_step(const Body& body);
  void run_body(const Body& body);
  void commit_in_body();
  void vote();
  [[noreturn]] void fail_early_write(const StateTable::Change& change, protocol::Position target);
  bool is_update_cut_short() const;
  void begin_update(bool in_recovery);
  void run_pending_updates();
  void run_as_update(const std::function<void()>& work);
  [[noreturn]] void fail_after_commit();
  Terminated report_torn(const std::string& why);

  MemberRuntime& runtime_;
  MemberSession& session_;
  ProgramDeclarations& declarations_;
  WriteTracker& writes_;
  CheckpointSaver& saver_;
  Termination& termination_;
  const AwaitVerdict await_verdict_;
  protocol::MemberMachine& machine_ = runtime_.machine;
  StepTimer& timer_ = runtime_.step_timer;
  StateTable& table_ = declarations_.table();

  CopyChecker checker_{table_, runtime_.options, runtime_.state_group,
                       [this](const std::string& name) { return runtime_.group(name); }};
  Auditor auditor_{runtime_, session_, table_, declarations_.ledger(), saver_.weights()};
  Attempt attempt_;
};

}  // namespace regroup
