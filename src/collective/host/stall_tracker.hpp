#pragma once

#include <map>
#include <optional>
#include <thread>

#include "src/collective/host/task_queue.hpp"

namespace regroup::collective {

/// Describes what a member is waiting for on the host, so that the coordinator can find the member
/// to blame for a timeout. A timeout fails every task and so erases that evidence; this class
/// records it first. It costs a healthy operation nothing. Every call needs the engine's lock.
class StallTracker {
 public:
  /// `queues` are all of the engine's task queues, and `active` those that have tasks.
  StallTracker(const std::map<transport::ChannelKey, TaskQueue>& queues,
               const std::vector<TaskQueue*>& active)
      : queues_(queues), active_(active) {}

  /// Records the unfinished tasks and the threads that wait for them. Call it before they fail.
  void record_timeout();

  /// Notes that the calling thread has tried to start an operation after a fault.
  void record_refused_operation();

  /// Whether a thread that was not waiting at the timeout has since tried to start an operation.
  /// If so, the program was still running, and was not blocked by the operations that timed out.
  bool program_continued() const noexcept { return program_continued_; }

  /// The waits at the timeout if there has been one, otherwise the present ones.
  Stall stall() const;

  /// Forgets the timeout, for a new generation.
  void clear();

 private:
  /// A thread that was waiting at the timeout, and the index in Stall::waits of what it awaited.
  struct Waiter {
    std::thread::id thread;
    std::size_t wait;
  };

  Stall snapshot() const;
  bool caller_was_waiting() const;

  const std::map<transport::ChannelKey, TaskQueue>& queues_;
  const std::vector<TaskQueue*>& active_;
  std::optional<Stall> at_timeout_;
  Clock::time_point timed_out_at_;
  std::vector<Waiter> waiters_;
  bool program_continued_ = false;
};

}  // namespace regroup::collective
