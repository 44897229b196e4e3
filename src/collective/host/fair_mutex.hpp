#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace regroup::collective {

/// A mutex that a polling thread can hold for a long time and still share, by calling yield(). If
/// that thread merely unlocked and locked a plain mutex, it would get the mutex back before a
/// waiting thread had woken up.
class FairMutex {
 public:
  void lock() {
    if (mutex_.try_lock()) return;
    queued_.fetch_add(1, std::memory_order_relaxed);
    mutex_.lock();
    queued_.fetch_sub(1, std::memory_order_relaxed);
    turns_.fetch_add(1, std::memory_order_relaxed);
  }

  bool try_lock_for(std::chrono::nanoseconds timeout) {
    if (mutex_.try_lock()) return true;
    queued_.fetch_add(1, std::memory_order_relaxed);
    const bool locked = mutex_.try_lock_until(Timer::now() + timeout);
    queued_.fetch_sub(1, std::memory_order_relaxed);
    if (locked) turns_.fetch_add(1, std::memory_order_relaxed);
    return locked;
  }

  void unlock() { mutex_.unlock(); }

  /// If any thread is waiting for the mutex, lets one have it first. The caller holds the mutex,
  /// and holds it again on return.
  void yield() {
    if (queued_.load(std::memory_order_relaxed) == 0) return;
    const unsigned turn = turns_.load(std::memory_order_relaxed);
    unlock();
    while (turns_.load(std::memory_order_relaxed) == turn &&
           queued_.load(std::memory_order_relaxed) != 0) {
      std::this_thread::yield();
    }
    lock();
  }

 private:
#ifdef __SANITIZE_THREAD__
  using Timer = std::chrono::system_clock;  // GCC 12's sanitizer misses locks timed by any other.
#else
  using Timer = std::chrono::steady_clock;
#endif

  std::timed_mutex mutex_;
  std::atomic<int> queued_ = 0;      // Threads that are waiting for the mutex.
  std::atomic<unsigned> turns_ = 0;  // How often a waiting thread has got it.
};

/// The inverse of a lock guard: releases a held mutex, and takes it again at the end of the scope.
class Unlocked {
 public:
  explicit Unlocked(FairMutex& lock) : lock_(lock) { lock_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  FairMutex& lock_;
};

}  // namespace regroup::collective
