#pragma once

#include "recovery/job/exit_handler.hpp"
#include "recovery/job/recovery_runner.hpp"

namespace regroup {

/// A member of a job. It owns the collaborators below, and runs the *task loop*: each of the
/// program's calls starts the protocol::MemberMachine, and the loop hands the machine's tasks to
/// the collaborators until the call is over. For the training thread.
class Job::Impl {
 public:
  explicit Impl(Options options);
  ~Impl();

  /// These implement the functions of Job that have the same names.
  void join();
  void set_mesh(const MeshShape& shape);
  void run(std::int64_t last_step, const TransactionRunner::Body& body);
  void run(const std::function<Next()>& plan, const TransactionRunner::Body& body);
  bool once(const std::function<void()>& body);
  Recovery recover(bool at_full_size);
  [[noreturn]] void stop(std::string_view reason);
  [[noreturn]] void roll_back(std::int64_t step, std::string_view reason);

  // The collaborators, in the order of their construction. Each holds references only to those
  // above it, and reaches those below it only through the callbacks that Impl gives it. Failpoints
  // is the exception: it acts on `runtime`, `session` and `declarations`.
  //
  // They are destroyed from the bottom up, and the order matters:
  // - `saver` waits for a checkpoint that is being written, while `session` still sends heartbeats.
  // - `session` disconnects and ends the heartbeat thread, which uses `watchdog` and `runtime`.
  // - `failpoints` goes last, because an operation may hit one for as long as `runtime` lives.
  Failpoints failpoints;
  MemberRuntime runtime;
  SaveWatchdog watchdog;
  MemberSession session{runtime, watchdog};
  ProgramDeclarations declarations{runtime, session, [this] { exits.before_release(); }};
  WriteTracker writes{runtime, declarations};
  CheckpointSaver saver{runtime, session, declarations};
  Termination termination{runtime, watchdog, session, declarations, writes, saver};
  ExitHandler exits;
  TransactionRunner transactions;
  StateLoader loader{runtime, session, declarations, writes, saver, transactions};
  RecoveryRunner recovery{runtime, session,     declarations, writes,
                          saver,   termination, transactions, loader};

 private:
  using Task = protocol::MemberMachine::Task;
  using Body = TransactionRunner::Body;

  std::unique_lock<StateLock> begin_call(const char* name);
  void run_tasks(const Body& body = {});
  void attempt_task(const Body& body);
  void perform_task(const Body& body);
  void compute(const Body& body);
  void interrupt(Cause cause, std::string_view reason);
  bool await_verdict(const StepAborted& aborted);
  bool may_have_read_garbage();
  bool retry_after_garbage();
  bool retry_after_out_of_memory();
  void abandon_call(const std::string& why);

  protocol::MemberMachine& machine_ = runtime.machine;
  std::function<Next()> plan_;                          ///< Set during a run that has a plan.
  std::optional<protocol::Position> out_of_memory_at_;  ///< Where a body last ran out of memory.
};

}  // namespace regroup
