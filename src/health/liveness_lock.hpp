#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <thread>

#include "src/base/shared_region.hpp"

namespace regroup {

/// Lets other processes on this machine detect this process's death. It is a robust mutex in shared
/// memory, which a long-lived thread holds.
///
/// The kernel marks the mutex before it tears down the address space of a dead process, and closes
/// sockets only afterwards. So a death shows in about 0.1 ms, where a closed socket takes 90 ms for
/// each GiB of memory. A forked child can keep a socket open, but it cannot keep this lock held.
class LivenessLock {
 public:
  LivenessLock();

  /// The text that another process passes to LivenessLockView::open(). Any thread.
  std::string address() const;

  /// Call both on the same thread. If that thread exits in between, the process counts as dead.
  void hold();
  void release();

 private:
  pthread_mutex_t* mutex() { return reinterpret_cast<pthread_mutex_t*>(region_.data()); }

  SharedRegion region_;
};

/// A read-only mapping of the LivenessLock of another process, its *owner*. Any thread.
class LivenessLockView {
 public:
  static bool is_on_this_machine(const std::string& address);
  static bool is_of_this_process(const std::string& address);

  /// Empty if the owner is on another machine, or already gone.
  static std::optional<LivenessLockView> open(const std::string& address);

  /// If the owner is another living process on this machine, kills it and returns true.
  static bool kill_owner(const std::string& address) noexcept;

  /// Whether the owner has died, or has released the lock.
  bool is_released() const noexcept;

  /// Blocks until the lock is no longer held or wake() is called. It may also return spuriously.
  void wait() const noexcept;
  void wake() const noexcept;

 private:
  explicit LivenessLockView(Mapping mapping) noexcept : mapping_(std::move(mapping)) {}

  Mapping mapping_;
};

/// Calls `on_released` when the owner of a liveness lock dies or releases the lock. The call comes
/// from the thread "regroup-watch", which the destructor joins.
class LivenessWatch {
 public:
  LivenessWatch(LivenessLockView liveness_lock, std::function<void()> on_released);
  ~LivenessWatch();

 private:
  LivenessLockView liveness_lock_;
  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> returned_ = false;  ///< The thread has stopped waiting.
  std::thread thread_;
};

}  // namespace regroup
