#pragma once

#include <span>
#include <string>

#include "tools/launcher/process.hpp"

namespace regroup {
class Service;
}

namespace regroup::tools {

/// Follows a job from inside its launcher, on the launcher's thread. The workers that it is shown
/// have not been reaped, so their process ids cannot belong to other processes yet.
class LauncherObserver {
 public:
  virtual ~LauncherObserver() = default;

  /// Called whenever the launcher wakes. The launcher wakes again within the returned time.
  virtual Duration observe(std::span<const Process* const> workers, Service& coordinator) = 0;

  /// Whether the launcher is to act as if it had been killed. It then only waits for its workers,
  /// and calls observe_orphans() in place of observe().
  virtual bool wants_launcher_dead() const = 0;
  virtual void observe_orphans(const Options& job) = 0;

  /// Returns whether to replace the worker even if its exit does not count as a death.
  virtual bool on_exit(const Process& worker, const Exit& exit, bool job_is_over) = 0;

  /// A signal has asked the launcher to stop. The launcher makes no more calls after this one.
  virtual void on_interruption() = 0;

  /// The reason why the launcher must kill the job, or an empty string.
  virtual std::string failure() const = 0;
};

}  // namespace regroup::tools
