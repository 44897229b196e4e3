#pragma once

#include "tools/launcher/coordinator_handle.hpp"
#include "tools/launcher/job_state.hpp"
#include "tools/run_command.hpp"

namespace regroup::tools {

/// Decides whether, and how soon, a dead worker is started again. The budget of restarts is the
/// whole job's, so a job of several nodes asks the coordinator for each restart. Nothing here
/// blocks. Only the launcher's thread uses it.
class RestartPolicy {
 public:
  using Clock = std::chrono::steady_clock;

  /// A request to replace one dead worker.
  struct Request {
    std::string death;  ///< How the worker died, for the log.
    Clock::time_point since;
    /// The job has evicted the worker, so this node may be cut off from the job for a long time.
    bool is_cut_off = false;
    /// The request takes the verdict on an earlier evicted worker of this node, and costs nothing.
    bool is_shared = false;
    std::optional<bool> is_granted = {};  ///< Empty while the request is undecided.
    CoordinatorHandle::Reply reply = {};
    Clock::time_point ask_at = {};  ///< The earliest time to ask the coordinator again.
  };

  /// All arguments must outlive the policy.
  RestartPolicy(const RunArguments& arguments, const Options& options, const JobState& job,
                const CoordinatorHandle& coordinator)
      : arguments_(arguments), options_(options), job_(job), coordinator_(coordinator) {}

  /// Decides at once if this node can do so alone. Otherwise poll() the request until it is
  /// decided.
  Request request(std::string death, bool was_evicted);

  /// `has_members` says whether any of this node's workers is in the job.
  void poll(Request& request, bool has_members);

  /// For a granted request: logs the restart, and returns the delay before the worker may start.
  /// The delay doubles with each of the `early_deaths`, the workers in a row that died before they
  /// joined.
  Duration announce(const Request& request, int early_deaths) const;

  /// Whether this node's own count leaves a restart, and the job has a use for a new worker.
  bool may_restart() const { return restarts_left_ > 0 && can_use_workers(); }

 private:
  bool can_use_workers() const { return job_.latest.restartable && !job_.is_ending(); }
  std::optional<bool> ask_coordinator(Request& request, bool has_members) const;

  const RunArguments& arguments_;
  const Options& options_;
  const JobState& job_;
  const CoordinatorHandle& coordinator_;
  int restarts_left_ = arguments_.max_restarts;
  std::optional<Clock::time_point> cut_off_at_;  ///< When an evicted worker last made a request.
  std::optional<bool> may_rejoin_;  ///< The verdict on that request, which later ones share.
};

}  // namespace regroup::tools
