#include "recovery/job/save_watchdog.hpp"

#include <unistd.h>

#include "src/base/log.hpp"

namespace regroup {

using namespace std::chrono_literals;

void SaveWatchdog::check(const Client& client) {
  using enum Terminated::Reason;
  FaultLatch& latch = runtime_.latch;
  const auto now = std::chrono::steady_clock::now();
  if (runtime_.signals.received() && !signalled_at_) signalled_at_ = now;
  if (is_cancelled_) return;

  // After a signal the process has only the grace period left. If the job needs a checkpoint, the
  // coordinator tells all members to save earlier than this, so this is a last resort.
  const bool is_overdue =
      signalled_at_ && now > *signalled_at_ + runtime_.options.grace_period * 4 / 5;
  if (is_overdue && runtime_.state_lock.is_in_program() && !latch.ending()) {
    latch.end({client.has_given_up() ? stopped : failed,
               "this member was told to leave, and no step boundary came"});
  }
  const std::optional<Terminated> ending = latch.ending();
  if (!ending) return;
  const std::optional<protocol::End> coordinator_end = client.end();
  if (!is_overdue && !(coordinator_end && coordinator_end->save)) return;

  const std::lock_guard lock(mutex_);
  if (is_stopped_ || thread_.joinable()) return;
  try {
    thread_ = start_thread("regroup-backup", [this, ending] { save_and_exit(*ending); });
  } catch (const std::system_error& error) {
    log::error("no thread can save the last step: {}", error.what());
    is_stopped_ = true;
  }
}

/// The fault latch has tripped by now, and a vote checks the latch under the StateLock. So once
/// this thread has that lock, no step can commit after the one that it saves.
void SaveWatchdog::save_and_exit(const Terminated& ending) {
  const auto is_needless = [&] { return is_cancelled_ || is_stopped_; };
  std::unique_lock lock(runtime_.state_lock.mutex(), std::defer_lock);
  poll_until(runtime_.orderly_wait(), 10ms, [&] { return is_needless() || lock.try_lock(); });
  if (!lock) {
    if (is_needless()) return;
    log::error("this member is stuck in an update, so its copy of step {} is torn and is not saved",
               runtime_.committed_step.load());
    ::_exit(1);
  }
  const Terminated outcome = save_(ending);
  lock.unlock();

  // Between calls the program may be doing useful work of its own, so only a signal ends it there.
  if (!runtime_.is_in_call && !runtime_.signals.received()) return;
  if (poll_until(1s, 10ms, is_needless)) return;
  log::write(outcome.exit_status() == 1 ? log::Level::error : log::Level::info, outcome.what());
  ::_exit(outcome.exit_status());
}

void SaveWatchdog::stop() {
  std::unique_lock lock(mutex_);
  is_stopped_ = true;
  lock.unlock();
  if (thread_.joinable()) thread_.join();
}

}  // namespace regroup
