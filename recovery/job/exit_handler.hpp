#pragma once

#include "recovery/job/termination.hpp"

namespace regroup {

/// The ways in which a program leaves its job: it finishes, fails, destroys its state or calls
/// exit(). On each of them, state that exists nowhere else is first handed over or saved.
///
/// It is for the training thread, and takes the StateLock itself. In exit() that thread waits while
/// the thread "regroup-exit" does the work in its place.
class ExitHandler {
 public:
  /// What an exit needs from the task loop. See the functions of Job::Impl and RecoveryRunner.
  struct Hooks {
    std::function<void()> run_tasks;
    std::function<void(const std::string& why)> abandon_call;
    std::function<protocol::Report()> make_report;
  };

  ExitHandler(MemberRuntime& runtime, MemberSession& session, ProgramDeclarations& declarations,
              CheckpointSaver& saver, Termination& termination, Hooks hooks)
      : runtime_(runtime),
        session_(session),
        declarations_(declarations),
        saver_(saver),
        termination_(termination),
        hooks_(std::move(hooks)) {}

  /// Call it at the start of each of the program's calls. From then on, exit() or an uncaught
  /// exception on the calling thread leaves this job in good order.
  void begin_call();
  /// Says that the program's call ends with an exception, or with exit().
  void note_call_failure(std::string_view why) { call_failure_ = truncate_reason(why); }
  /// Makes both ignore this job again.
  void unregister() noexcept;

  /// These implement ~Job() and Job::fail().
  void finish() noexcept;
  void fail(std::string_view why) noexcept;

  /// Call it before any Registration of state goes. The first call is the last instant at which the
  /// member has all its state, so it saves the last step if that is still needed.
  void before_release() noexcept;
  /// The same when the job is destroyed, for a program that still holds all its Registrations.
  void before_destruction() noexcept;

 private:
  static ExitHandler* of_this_thread() noexcept;
  void await_others();
  bool have_all_finished();
  bool must_save_last_step() const;
  void handle_exit(int status) noexcept;

  /// The job of this process that the program has called last.
  static inline std::atomic<ExitHandler*> latest_ = nullptr;

  MemberRuntime& runtime_;
  MemberSession& session_;
  ProgramDeclarations& declarations_;
  CheckpointSaver& saver_;
  Termination& termination_;
  const Hooks hooks_;
  protocol::MemberMachine& machine_ = runtime_.machine;

  std::atomic<pid_t> thread_ = 0;            ///< The thread that has made the latest call.
  std::optional<std::string> call_failure_;  ///< Why the latest call failed, if it did.
  bool has_released_ = false;
};

}  // namespace regroup
