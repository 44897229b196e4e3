#include "recovery/job/exit_handler.hpp"

#include <unistd.h>

#include <cstdlib>
#include <exception>

#include "src/base/log.hpp"
#include "src/base/posix.hpp"

namespace regroup {

using namespace protocol;

/// Neither exit() nor an exception that nothing catches destroys what is on the program's stack, so
/// ~Job() would never run without these handlers.
void ExitHandler::begin_call() {
  call_failure_.reset();
  static std::once_flag once;
  const auto on_exit = [](int status, void* /*unused*/) {
    if (ExitHandler* handler = of_this_thread()) handler->handle_exit(status);
  };
  static std::terminate_handler earlier = nullptr;
  const auto on_terminate = [] {
    ExitHandler* handler = of_this_thread();
    if (handler != nullptr && std::current_exception()) handler->fail(describe_current_exception());
    earlier();
  };
  std::call_once(once, [&] {
    ::on_exit(on_exit, nullptr);
    earlier = std::get_terminate();
    std::set_terminate(on_terminate);
  });
  thread_ = kernel_thread_id();
  latest_ = this;
}

ExitHandler* ExitHandler::of_this_thread() noexcept {
  ExitHandler* handler = latest_;
  return handler != nullptr && handler->thread_ == kernel_thread_id() ? handler : nullptr;
}

void ExitHandler::unregister() noexcept {
  ExitHandler* self = this;
  latest_.compare_exchange_strong(self, nullptr);
}

/// The member stays until all ranks have finished. A peer may still be reading this member's last
/// message, or a recovery may need its report to learn the result of the last vote.
void ExitHandler::finish() noexcept {
  if (!machine_.is_admitted()) return;
  const std::lock_guard lock(runtime_.state_lock);
  try {
    if (const auto ending = runtime_.latch.ending()) return termination_.note_end(*ending);
    runtime_.failpoints.hit(Point::finish);
    if (call_failure_ && must_save_last_step()) termination_.save_alone();
    Checkpointer* checkpointer = saver_.checkpointer();
    try {
      runtime_.comm.drain();
      if (checkpointer && must_save_last_step() && termination_.verify_intact()) {
        saver_.save(session_.state_view(), false);
      }
    } catch (const StepAborted&) {
      runtime_.comm.quiesce();  // The report below carries the fault to the coordinator.
    }
    if (checkpointer) checkpointer->drain();
    Report report = hooks_.make_report();
    report.activity = Activity::finished;
    session_.client().send(std::move(report));
    await_others();
  } catch (const Terminated& ending) {
    termination_.note_end(ending);  // The usual case: the job's End has ended await_others().
  } catch (const std::exception& error) {
    log::warning("cannot wait for the other ranks to finish: {}", error.what());
  }
}

/// Throws Terminated when the coordinator ends the job. It returns if no coordinator answers, or
/// once the operation timeout and all long phases of other members have passed.
void ExitHandler::await_others() {
  using Clock = std::chrono::steady_clock;
  for (auto deadline = Clock::now() + runtime_.options.op_timeout;;
       deadline = runtime_.comm.extended_deadline()) {
    while (session_.client().await(deadline)) continue;
    const auto now = Clock::now();
    if (now < deadline || now >= runtime_.comm.extended_deadline()) break;
  }
  if (must_save_last_step()) termination_.save_alone();
  if (session_.client().has_given_up() && have_all_finished())
    return termination_.note_end({Terminated::Reason::finished, "all ranks have finished"});
  termination_.record_in_journal({Terminated::Reason::finished, "this member has finished"});
}

/// With no coordinator, the ranks find out among themselves whether the job has finished. A rank
/// that passes the first barrier knows that. The second keeps it from leaving, which would look
/// like a death, until the others know it too.
bool ExitHandler::have_all_finished() {
  if (machine_.is_closed()) return false;  // Some ranks may have left already.
  bool is_known = false;
  try {
    runtime_.state_group.barrier();
    is_known = true;
    runtime_.state_group.barrier();
  } catch (const StepAborted&) {
    runtime_.comm.quiesce();
  }
  return is_known;
}

/// If other members hold copies of all this member's state, the coordinator ends it at once.
/// Otherwise the member takes part in one more recovery, in which it donates its state or the job
/// saves and stops.
void ExitHandler::fail(std::string_view why) noexcept {
  if (runtime_.is_in_call || !declarations_.begin_failing()) return;
  const std::lock_guard lock(runtime_.state_lock);
  try {
    if (const auto ending = runtime_.latch.ending()) return termination_.note_end(*ending);
    // A member that is catching up only repeats calls that the job is past, so its failure says
    // nothing about the job.
    if (!termination_.can_save() || machine_.is_behind()) return;
    if (machine_.is_closed()) return termination_.save_alone();
    const ProgramFailure failure{
        call_failure_ ? ProgramFailure::Site::body : ProgramFailure::Site::between_calls,
        call_failure_.value_or(truncate_reason(why)), runtime_.step()};
    session_.client().send(failure);
    session_.abort(Cause::application, failure.text);
    machine_.begin_stop();
    hooks_.run_tasks();
    if (termination_.holds_last_copy()) termination_.save_alone();
  } catch (const Terminated& ending) {
    if (ending.reason() == Terminated::Reason::stopped) log::info("{}", ending.what());
    if (!call_failure_) termination_.save_overwritten_state();
  } catch (...) {
    log::error("this member's state may be lost: {}", describe_current_exception());
  }
}

void ExitHandler::before_release() noexcept {
  if (runtime_.is_in_call || !declarations_.is_frozen() || std::exchange(has_released_, true))
    return;
  if (std::uncaught_exceptions() > 0) return fail("an exception ends the program");
  const std::lock_guard lock(runtime_.state_lock);
  if (must_save_last_step()) termination_.save_alone();
}

void ExitHandler::before_destruction() noexcept {
  call_failure_.reset();  // finish() or fail() has dealt with it, or the job was abandoned.
  before_release();
}

/// The last step is worth saving if the job has a checkpoint folder, or if the program has caught
/// an exception from its last call and leaves with its training unfinished.
bool ExitHandler::must_save_last_step() const {
  const std::optional<End> end = session_.client().end();
  if (end && end->restart) return false;
  const bool is_wanted = !runtime_.options.checkpoint_dir.empty() || call_failure_;
  return is_wanted && termination_.can_save() && !machine_.is_behind() &&
         saver_.saved_step() != runtime_.step();
}

void ExitHandler::handle_exit(int status) noexcept try {
  // If the lock is held, exit() was called from a hook or an update. Only in a publish hook is the
  // state known not to be torn.
  const bool is_in_hook = runtime_.state_lock.is_held();
  if (is_in_hook && machine_.task() != MemberMachine::Task::publish) return;
  // exit() has destroyed this thread's thread_local objects already, so a new thread does the work.
  start_thread("regroup-exit", [&] {
    if (is_in_hook) return termination_.save_alone();
    if (!runtime_.is_in_call && status == 0) return finish();
    const std::string why = fmt::format("it called exit({})", status);
    if (runtime_.is_in_call) {
      const std::lock_guard lock(runtime_.state_lock);
      if (!termination_.has_ended()) hooks_.abandon_call(why);
      runtime_.is_in_call = false;
    }
    fail(why);
  }).join();
} catch (const std::system_error& error) {
  log::error("this member's state may be lost: {}", error.what());
}

}  // namespace regroup
