// How a member saves when its training thread does not come back in time.
//
// Protected state is in the custody of the training thread whenever that is inside the library or
// in an update. While the program computes, or is between calls, the state is that of the last
// commit, and another thread can take custody and save it.

#include <unistd.h>

#include <thread>

#include "recovery/job/job_impl.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"

namespace regroup {

using namespace std::chrono_literals;

/// On the heartbeat thread.
void Job::Impl::consider_rescue() {
  using enum Terminated::Reason;
  const auto now = std::chrono::steady_clock::now();
  if (signals_.received() && !signalled_at_) signalled_at_ = now;
  if (committed_step_ == 0 || has_noticed_end_) return;

  // The coordinator has all save before this, if the job needs that.
  const bool is_overdue = signalled_at_ && now > *signalled_at_ + options_.grace_period * 4 / 5;
  if (is_overdue && is_in_program_ && !latch_.ending()) {
    latch_.end({client_->has_given_up() ? stopped : failed,
                "this member was told to leave, and no step boundary came"});
  }
  const std::optional<Terminated> ending = latch_.ending();
  const std::optional<protocol::End> said = ending ? client_->end() : std::nullopt;
  if (!ending || !(is_overdue || (said && said->save))) return;

  const std::lock_guard lock(rescuer_mutex_);
  if (is_closing_ || rescuer_.joinable()) return;
  try {
    rescuer_ = start_thread("regroup-rescue", [this, end = *ending] { rescue(end); });
  } catch (const std::system_error& error) {
    log::error("no thread can save the last step: {}", error.what());
    is_closing_ = true;
  }
}

/// The latch is tripped, and the vote looks at it under custody. So no later step can commit.
void Job::Impl::rescue(const Terminated& ending) {
  const auto is_needless = [&] { return has_noticed_end_ || is_closing_; };
  const auto wait_for = [&](Duration patience, const auto& condition) {
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (!is_needless() && std::chrono::steady_clock::now() < deadline) {
      if (condition()) return true;
      std::this_thread::sleep_for(10ms);
    }
    return false;
  };

  std::unique_lock custody(custody_mutex_, std::defer_lock);
  if (!wait_for(options_.grace_period, [&] { return custody.try_lock(); })) {
    if (is_needless()) return;
    log::error("this member is stuck in an update, so its copy of step {} is torn and is not saved",
               committed_step_.load());
    ::_exit(1);
  }
  conclude(ending, ending.reason() == Terminated::Reason::stopped);
  const Terminated result = ending_.value();
  custody.unlock();

  // A program that is between calls may be doing what it was run for.
  if (!busy_ && !signals_.received()) return;
  wait_for(1s, [] { return false; });
  if (is_needless()) return;
  log::write(result.exit_status() == 1 ? log::Level::error : log::Level::info, result.what());
  ::_exit(result.exit_status());
}

void Job::Impl::stop_rescuer() {
  std::unique_lock lock(rescuer_mutex_);
  is_closing_ = true;
  lock.unlock();
  if (rescuer_.joinable()) rescuer_.join();
}

void Job::Impl::take_custody() {
  if (!custody_.owns_lock()) custody_.lock();
  is_in_program_ = false;
}

void Job::Impl::release_custody() noexcept {
  is_in_program_ = true;
  if (custody_.owns_lock()) custody_.unlock();
}

}  // namespace regroup
