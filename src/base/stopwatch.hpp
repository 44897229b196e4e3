#pragma once

#include <atomic>
#include <cstdint>
#include <ctime>
#include <mutex>
#include <thread>

#include "regroup/types.hpp"
#include "src/base/posix.hpp"

namespace regroup {

/// Measures the training thread's own time, to find stragglers. Own time excludes the time spent
/// waiting for other members, and the time spent in the kernel's run queue. Any thread.
class Stopwatch {
 public:
  /// Marks a wait for other members, for as long as it lives. Another thread may do the waiting, as
  /// with PyTorch's futures. Then only the training thread's processor time counts as its own, and
  /// its sleep counts as waiting. A Pause costs almost nothing while the stopwatch is null or
  /// stopped.
  class Pause {
   public:
    explicit Pause(Stopwatch* watch) noexcept
        : watch_(watch), waits_(watch != nullptr && watch->running_ ? watch->pause() : nullptr) {}
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause() {
      if (waits_ != nullptr) watch_->resume(*waits_);
    }

   private:
    Stopwatch* const watch_;
    int* const waits_;
  };

  /// Totals since start().
  struct Reading {
    Duration own{};
    Duration waited{};
    std::int64_t system_calls = 0;  ///< How many the measuring itself has made.
  };

  /// The thread that calls start() is taken to be the training thread.
  void start() noexcept;
  void stop() noexcept;
  Reading read() noexcept;

 private:
  int* pause() noexcept;
  void resume(int& waits) noexcept;
  void advance(bool needs_processor_time) noexcept;

  std::atomic<bool> running_ = false;
  std::mutex mutex_;  // Guards the fields below.
  std::thread::id thread_;
  Fd statistics_;
  clockid_t processor_clock_ = CLOCK_MONOTONIC;
  int own_waits_ = 0;
  int other_waits_ = 0;
  Reading reading_;
  // The two clocks at the last advance(): the monotonic clock less the time in the run queue, and
  // the training thread's processor time.
  Duration unqueued_{};
  Duration processor_{};
};

}  // namespace regroup
