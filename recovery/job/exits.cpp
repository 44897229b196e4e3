// The ways in which a program leaves its job. On none of them does it take the only copy along.

#include <unistd.h>

#include <cstdlib>
#include <mutex>

#include "recovery/job/job_impl.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"

namespace regroup {

using namespace protocol;

/// Stays until all have finished: a peer may still be reading its last message, or need it as a
/// witness of the last vote.
void Job::Impl::finish() noexcept {
  if (!machine_.is_admitted()) return;
  const Custody custody(*this);
  try {
    if (const auto ending = latch_.ending()) return note_end(*ending);
    reach(Point::finish);
    if (thrown_ && owes_last_step()) save_alone(Duration::zero());
    try {
      comm_.drain();
      if (checkpointer_ && owes_last_step() && is_intact()) save_checkpoint(state_view_);
    } catch (const StepAborted&) {
      comm_.quiesce();  // The report carries the fault.
    }
    if (checkpointer_) checkpointer_->drain();
    Report report = make_report();
    report.activity = Activity::finished;
    client_->send(std::move(report));
    await_others();
  } catch (const Terminated& ending) {
    note_end(ending);  // The job's End, which is what it was waiting for.
  } catch (const std::exception& error) {
    log::warning("cannot wait for the other ranks to finish: {}", error.what());
  }
}

void Job::Impl::await_others() {
  using Clock = std::chrono::steady_clock;
  for (auto deadline = Clock::now() + options_.op_timeout;; deadline = comm_.extended_deadline()) {
    while (client_->await(deadline)) continue;
    const auto now = Clock::now();
    if (now < deadline || now >= comm_.extended_deadline()) break;
  }
  if (owes_last_step()) save_alone(Duration::zero());
  record_end(Terminated(Terminated::Reason::finished, "this member has finished"));
}

/// The coordinator sends it away at once if its state is safe elsewhere. If not, it hands that
/// over, or the job stops and saves.
void Job::Impl::fail(std::string_view why) noexcept {
  if (busy_ || std::exchange(is_failing_, true)) return;
  const Custody custody(*this);
  try {
    if (const auto ending = latch_.ending()) return note_end(*ending);
    // What one that is catching up does on its way is no news of the job's.
    if (!can_save() || catching_up()) return;
    if (machine_.is_closed()) return save_alone(Duration::zero());
    const ProgramFailure failure{
        thrown_ ? ProgramFailure::Site::body : ProgramFailure::Site::between_calls,
        thrown_.value_or(std::string(why.substr(0, max_reason_bytes))), step()};
    client_->send(failure);
    abort(Cause::application, failure.text);
    machine_.begin_stop();
    drive({});
    if (holds_last_copy()) save_alone(Duration::zero());
  } catch (const Terminated& ending) {
    if (ending.reason() == Terminated::Reason::stopped) log::info("{}", ending.what());
    if (!thrown_) salvage();
  } catch (...) {
    log::error("this member's state may be lost: {}", describe_current_exception());
  }
}

/// The program has overwritten state between calls and then failed, so the last commit is gone.
/// What memory holds may be halfway through those writes. It beats nothing, but only the user can
/// tell what it is worth, so it goes where no launch looks by itself.
void Job::Impl::salvage() noexcept try {
  if (!saved_in_ || !is_in_new_folder_ || !checkpointer_ || checkpointer_->has_step(step())) return;
  if (is_intact()) return;
  table_.trust_in_place();
  table_.begin_update();
  after_update.run();
  table_.end_update(false);
  const Position position = machine_.position().opening();
  checkpointer_->save_emergency(holder(*saved_in_), position);
  await_checkpoint(*saved_in_, position,
                   std::min(options_.heartbeat_timeout, options_.grace_period));
  if (const std::optional<std::string> saved = checkpointer_->describe_best()) {
    log::warning(
        "{}, but with what the program has written to its state since, which may be half done. To "
        "resume at its next call all the same, give --checkpoint-dir {}",
        *saved, quote(checkpointer_->folder().string()));
  }
} catch (...) {
  log::error("cannot save what is left of step {}: {}", step(), describe_current_exception());
}

/// The first Registration of state is going, so this is the last instant at which all is there.
void Job::Impl::before_release() noexcept {
  if (busy_ || !declaration_.complete || std::exchange(has_released_, true)) return;
  if (std::uncaught_exceptions() > 0) return fail("an exception ends the program");
  const Custody custody(*this);
  if (owes_last_step()) save_alone(Duration::zero());
}

/// A program that calls exit() destroys nothing on its stack.
void Job::Impl::follow_exit() {
  static std::once_flag once;
  const auto on_exit = [](int status, void* /*unused*/) {
    Impl* job = latest_.load();
    if (job != nullptr && job->thread_ == ::gettid()) job->exit_with(status);
  };
  std::call_once(once, [&] { ::on_exit(on_exit, nullptr); });
  thread_ = ::gettid();
  latest_ = this;
}

void Job::Impl::exit_with(int status) noexcept try {
  const bool is_in_hook = custody_.owns_lock();
  if (is_in_hook && machine_.task() != Task::publish) return;  // Its state may be torn.
  // This thread's thread_local objects are gone already.
  start_thread("regroup-exit", [&] {
    if (is_in_hook) return save_alone(Duration::zero());
    if (!busy_ && status == 0) return finish();
    const std::string why = fmt::format("it called exit({})", status);
    if (busy_) {
      const Custody custody(*this);
      if (!ending_) abandon_call(why);
      busy_ = false;
    }
    fail(why);
  }).join();
} catch (const std::system_error& error) {
  log::error("this member's state may be lost: {}", error.what());
}

}  // namespace regroup
