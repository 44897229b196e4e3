#include "src/collective/host/stall_tracker.hpp"

namespace regroup::collective {

void StallTracker::record_timeout() {
  timed_out_at_ = Clock::now();
  at_timeout_ = snapshot();
  for (std::size_t i = 0; i < active_.size(); ++i) {
    for (const Task* task = active_[i]->current(); task != nullptr; task = task->next) {
      const std::thread::id waiter = task->completion->waiter;
      if (waiter != std::thread::id()) waiters_.push_back({waiter, i});
    }
  }
}

void StallTracker::record_refused_operation() { program_continued_ |= !caller_was_waiting(); }

/// A waiting thread does not prove that the program is blocked: the thread may only be completing
/// futures in the background. The caller is taken to be the thread that runs the program.
/// - If the caller was waiting itself, only its own waits block the program.
/// - If it was not, it may have been waiting for one of the other threads, so their waits count.
/// - But if the program has gone on to another operation, it was only late, and they do not count.
Stall StallTracker::stall() const {
  Stall stall = at_timeout_ ? *at_timeout_ : snapshot();
  if (at_timeout_) {
    for (Stall::Wait& wait : stall.waits) wait.waited += Clock::now() - timed_out_at_;
  }
  if (program_continued_ || caller_was_waiting()) {
    for (Stall::Wait& wait : stall.waits) wait.blocks = false;
    for (const auto& [thread, wait] : waiters_) {
      stall.waits[wait].blocks |= thread == std::this_thread::get_id();
    }
  }
  return stall;
}

void StallTracker::clear() {
  at_timeout_.reset();
  waiters_.clear();
  program_continued_ = false;
}

Stall StallTracker::snapshot() const {
  Stall stall;
  for (const TaskQueue* queue : active_) stall.waits.push_back(queue->describe_wait(Clock::now()));
  for (const auto& [key, queue] : queues_) {
    stall.counts.push_back({{key.group, key.from, key.to}, queue.pushed()});
  }
  return stall;
}

bool StallTracker::caller_was_waiting() const {
  return std::ranges::count(waiters_, std::this_thread::get_id(), &Waiter::thread) != 0;
}

}  // namespace regroup::collective
