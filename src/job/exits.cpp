// The ways in which a program leaves its job. On none of them does it take the only copy along.

#include <unistd.h>

#include <cstdlib>
#include <mutex>

#include "base/log.hpp"
#include "job/job_impl.hpp"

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
      gate_.drain();
      if (archive_ && owes_last_step() && is_intact()) save_checkpoint(state_view_);
    } catch (const StepAborted&) {
      gate_.quiesce();  // The report carries the fault.
    }
    if (archive_) archive_->drain();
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
  for (auto deadline = Clock::now() + options_.op_timeout;; deadline = gate_.reprieved_until()) {
    while (client_->await(deadline)) continue;
    const auto now = Clock::now();
    if (now < deadline || now >= gate_.reprieved_until()) break;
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
        thrown_ ? ProgramFailure::Place::body : ProgramFailure::Place::between_calls,
        thrown_.value_or(std::string(why.substr(0, max_reason_bytes))), step()};
    client_->send(failure);
    abort(Cause::application, failure.text);
    machine_.begin_stop();
    drive({});
  } catch (const Terminated& ending) {
    if (ending.reason() == Terminated::Reason::stopped) log::info("{}", ending.what());
  } catch (...) {
    log::error("this member's state may be lost: {}", describe_current_exception());
  }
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

void Job::Impl::exit_with(int status) noexcept {
  const std::string why = fmt::format("it called exit({})", status);
  if (busy_) {
    if (custody_.owns_lock()) return;  // It is in an update or a hook.
    take_custody();
    if (!ending_) abandon_call(why);
    busy_ = false;
  } else if (status == 0) {
    return before_release();
  }
  fail(why);
}

}  // namespace regroup
