#pragma once

#include <atomic>
#include <cstdint>
#include <ctime>
#include <mutex>
#include <thread>

#include "regroup/types.hpp"
#include "src/base/posix.hpp"

namespace regroup {

/// Measures the training thread's own time: what passes while it neither waits for another member
/// nor stands in the kernel's queue for a processor. Any thread.
class Stopwatch {
 public:
  /// Marks a wait for other members. If it is another thread's, as PyTorch's futures have it, the
  /// training thread is taken to wait whenever it sleeps meanwhile. It costs next to nothing while
  /// the stopwatch is null or stopped.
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

  /// Since start().
  struct Reading {
    Duration own{};
    Duration waited{};
    std::int64_t system_calls = 0;  ///< That the measuring has cost.
  };

  /// The caller is the training thread.
  void start() noexcept;
  void stop() noexcept;
  Reading read() noexcept;

 private:
  int* pause() noexcept;
  void resume(int& waits) noexcept;
  void advance(bool needs_processor_time) noexcept;

  std::atomic<bool> running_ = false;
  std::mutex mutex_;
  std::thread::id thread_;
  Fd statistics_;
  clockid_t processor_clock_ = CLOCK_MONOTONIC;
  int own_waits_ = 0;
  int other_waits_ = 0;
  Reading reading_;
  Duration unqueued_{};  // The two clocks, at the last advance().
  Duration processor_{};
};

}  // namespace regroup
