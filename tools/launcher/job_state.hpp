#pragma once

#include <optional>

#include "recovery/control/service.hpp"
#include "tools/launcher/process.hpp"

namespace regroup::tools {

/// Whether the worker has a rank, and is either still in the job or has finished it.
bool holds_rank(const WorkerStatus& worker);

/// Whether the job has sent the worker away on purpose, so that the worker needs no replacement.
bool was_dismissed(const WorkerStatus& worker);

/// What a launcher has learned about the job from its own workers and from a coordinator in its
/// own process, and the exit status that follows. Only the launcher's thread uses it.
struct JobState {
  /// Takes in a worker's latest report.
  void note(const WorkerStatus& worker);

  /// Takes in the status of a coordinator that runs in this process.
  void note(const Service::Status& status);

  /// Takes in a worker's exit, and returns whether the exit counts as a death.
  bool note_exit(const WorkerStatus& worker, const Exit& exit);

  /// Whether the job, or this node's part in it, is over or is being ended. No worker starts then.
  bool is_ending() const { return outcome || is_stopping || forced_status; }

  /// Whether the worker is running the rest of its program after a finished job, which may take
  /// any time. A worker that the job has left behind does not count, even while it is exiting.
  bool is_finishing(const WorkerStatus& worker) const;

  /// The launcher's exit status, once no worker is left.
  int exit_status() const;

  WorkerStatus latest;  ///< The last report of any worker that has joined.
  std::optional<Terminated::Reason> outcome = {};  ///< Why the job has ended, once it has.
  std::optional<int> forced_status = {};  ///< Set when the launcher kills all of its workers.
  bool is_stopping = false;               ///< A signal has asked the launcher to stop.
  bool any_stepped = false;               ///< A worker has committed a step.
  bool any_saved = false;                 ///< A worker has stopped with a complete checkpoint.
  bool any_failed = false;                ///< A worker has died.
  bool any_quit_early = false;            ///< A worker has exited with 0 in the middle of a call.
  bool any_misused = false;               ///< A worker has exited with 2, which means wrong usage.
  Reached furthest{};  ///< The furthest that any worker has come, or where the job ended.
  std::optional<Reached> failed_at = {};  ///< The furthest that any rank came before it died.
};

}  // namespace regroup::tools
