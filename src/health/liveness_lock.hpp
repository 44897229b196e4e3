#pragma once

#include <atomic>
#include <functional>
#include <optional>
#include <string>
#include <thread>

#include "src/base/shared_region.hpp"

namespace regroup {

/// Shows this process's death to others on its machine: a robust mutex in shared memory, held by a
/// long-lived thread. The kernel marks it before it tears the address space down, so it is seen in
/// about 0.1 ms where a closed socket takes 90 ms for each GiB, and no forked child can hide it.
class LivenessLock {
 public:
  LivenessLock();

  /// For LivenessLockView::open().
  std::string address() const;

  /// Call both on one thread. Its exit in between counts as the process's death.
  void hold();
  void release();

 private:
  SharedRegion region_;
};

/// Another process's lifeline.
class LivenessLockView {
 public:
  static bool is_on_this_machine(const std::string& address);
  static bool is_of_this_process(const std::string& address);

  /// Empty if its owner is on another machine, or already gone.
  static std::optional<LivenessLockView> open(const std::string& address);

  /// Kills its owner, and returns true, if that is another living process on this machine.
  static bool kill_owner(const std::string& address) noexcept;

  /// Whether its owner has died, or let go.
  bool cut() const noexcept;

  /// Returns once cut(), after a wake(), or spuriously.
  void wait() const noexcept;
  void wake() const noexcept;

 private:
  explicit LivenessLockView(Mapping mapping) noexcept : mapping_(std::move(mapping)) {}

  Mapping mapping_;
};

/// Calls `on_cut`, on a thread of its own, when a lifeline is cut.
class LivenessWatch {
 public:
  LivenessWatch(LivenessLockView liveness_lock, std::function<void()> on_cut);
  ~LivenessWatch();

 private:
  LivenessLockView liveness_lock_;
  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> returned_ = false;
  std::thread thread_;
};

}  // namespace regroup
