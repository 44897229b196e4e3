#pragma once

#include "recovery/control/client.hpp"
#include "recovery/job/runtime.hpp"

namespace regroup {

/// Saves the member's state when the member must end and its training thread does not come back to
/// the library in time, because the program hangs or computes for long.
///
/// The heartbeat thread calls check(), which starts the thread "regroup-backup" at most once. That
/// thread takes the StateLock, saves, and exits the process if the training thread stays away.
class SaveWatchdog {
 public:
  /// Saves what `ending` calls for, and returns the member's outcome. It runs under the StateLock.
  using Save = std::function<Terminated(const Terminated& ending)>;

  SaveWatchdog(MemberRuntime& runtime, Save save) : runtime_(runtime), save_(std::move(save)) {}

  /// For the heartbeat thread, whose first calls may come before `client` has its value.
  void check(const Client& client);

  /// Says that the training thread has noticed the member's end, and saves by itself.
  void cancel() noexcept { is_cancelled_ = true; }

  /// Joins the watchdog's thread, and lets none start later. Call it before destroying anything
  /// that `save` uses.
  void stop();

 private:
  void save_and_exit(const Terminated& ending);

  MemberRuntime& runtime_;
  const Save save_;
  std::optional<std::chrono::steady_clock::time_point> signalled_at_;  ///< Only check() uses it.
  std::atomic<bool> is_cancelled_ = false;
  std::atomic<bool> is_stopped_ = false;
  std::mutex mutex_;  ///< Keeps check() from starting `thread_` once stop() has been called.
  std::thread thread_;
};

}  // namespace regroup
