#pragma once

#include <atomic>
#include <mutex>

namespace regroup {

/// Guards protected state, and the job's classes that read it, against the SaveWatchdog's thread.
///
/// The training thread holds the lock while it is inside the library, in a hook or in an update. It
/// releases the lock while a body computes and between the program's calls. Protected state is then
/// that of the last commit, so the watchdog can take the lock and save that state.
class StateLock {
 public:
  /// For the training thread. The calls do not nest, and repeating either one does nothing.
  void lock() {
    if (!is_held()) training_thread_.lock();
    is_in_program_ = false;
  }
  void unlock() noexcept {
    is_in_program_ = true;
    if (is_held()) training_thread_.unlock();
  }
  bool is_held() const noexcept { return training_thread_.owns_lock(); }

  /// Whether the training thread runs the program's own code without the lock. Any thread.
  bool is_in_program() const noexcept { return is_in_program_; }

  /// For the watchdog's thread, which locks the mutex directly.
  std::mutex& mutex() noexcept { return mutex_; }

 private:
  std::mutex mutex_;
  std::unique_lock<std::mutex> training_thread_{mutex_, std::defer_lock};
  std::atomic<bool> is_in_program_ = true;
};

}  // namespace regroup
