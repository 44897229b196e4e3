#pragma once

#include <span>
#include <string>

#include "tools/launcher/process.hpp"

namespace regroup {
class Service;
}

namespace regroup::tools {

/// Follows a job from inside its launcher, on the launcher's thread. A worker that it is shown has
/// not been reaped, so a signal to one can reach no stranger.
class LauncherObserver {
 public:
  virtual ~LauncherObserver() = default;

  /// Called whenever the launcher wakes, which it does again within the returned time.
  virtual Duration observe(std::span<const Process* const> workers, Service& coordinator) = 0;

  /// Whether the launcher is to act as if it had been killed. It then only waits for its workers,
  /// and calls observe_orphans() in place of observe().
  virtual bool wants_launcher_dead() const = 0;
  virtual void observe_orphans(const Options& job) = 0;

  /// Returns whether to replace the worker even if it has not died.
  virtual bool on_exit(const Process& worker, const Exit& exit, bool job_is_over) = 0;

  /// The launcher has been told to stop, and makes no more calls.
  virtual void on_interruption() = 0;

  /// Why the launcher must kill the job. Empty while it need not.
  virtual std::string failure() const = 0;
};

}  // namespace regroup::tools
