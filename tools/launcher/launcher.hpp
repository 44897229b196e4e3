#pragma once

#include <chrono>
#include <list>
#include <optional>
#include <string>

#include "src/checkpoint/memory_server.hpp"
#include "tools/launcher/coordinator_handle.hpp"
#include "tools/launcher/foreign_program.hpp"
#include "tools/launcher/fork_server.hpp"
#include "tools/launcher/observer.hpp"
#include "tools/launcher/restart_policy.hpp"
#include "tools/launcher/run_folder.hpp"
#include "tools/metrics/server.hpp"
#include "tools/run_command.hpp"

namespace regroup::tools {

/// Starts one node's workers, relays their output, replaces those that die, and waits until all
/// have exited. It learns the state of the job from its own workers, so it works the same way
/// wherever the coordinator is.
///
/// All of its logic runs in one event loop, on the thread that calls run(). The output writer, the
/// metrics server and a coordinator in this process have threads of their own.
class Launcher {
 public:
  /// `options` are those that the workers will read from their environment. `coordinator` is null
  /// unless the coordinator runs in this process.
  Launcher(const RunArguments& arguments, Options options, std::unique_ptr<Service> coordinator);

  /// Returns the exit status, once no worker is left.
  int run(LauncherObserver* observer = nullptr);

  bool any_failed() const noexcept { return job_.any_failed; }

 private:
  using Clock = std::chrono::steady_clock;
  using Reason = Terminated::Reason;

  /// One worker's position on this node. A replacement takes over the dead worker's slot.
  struct Slot {
    int local_rank = 0;
    /// The next worker's RANK: the initial rank of the last worker in this slot that had one.
    Rank rank = 0;
    /// The rank that the job expects from this slot, until one of its workers has joined and
    /// exited.
    std::optional<Rank> initial_member;
    int restarts = 0;
    /// The workers in a row that have died here before they joined.
    int early_deaths = 0;
    bool has_finished = false;  ///< The last worker here has exited with 0.
    std::optional<RestartPolicy::Request> restart = {};  ///< While the request is undecided.
    std::optional<Clock::time_point> start_at = {};
    std::optional<Clock::time_point> kill_at = {};
    /// Set while a signal such as SIGSTOP has stopped the worker.
    std::optional<Clock::time_point> stopped_since = {};
    EvictionCheck eviction_check = {};
    std::optional<Process> process = {};

    bool in_use() const noexcept { return process || start_at || restart; }
    bool has_member() const noexcept { return process && process->status().joined; }
    bool has_rank() const { return process && holds_rank(process->status()); }
  };

  Variables shared_variables() const;
  void start(Slot& slot);
  Duration observe();
  int simulate_death();
  bool may_kill_stopped(Slot& slot);
  int finish();
  void wait(Duration longest);
  void read_status(Slot& slot);
  void handle_signal(int number);
  void stop();
  void supervise(Slot& slot);
  void on_exit(Slot& slot, const Exit& exit);
  void replace(Slot& slot, const std::string& death, bool was_evicted = false);
  void follow_restart(Slot& slot, const protocol::Restart& restart);
  int save_from_memory(int status);
  void apply_verdict(Slot& slot);
  void give_up_on(Slot& slot);
  bool serves_others();
  void update_job();
  void watch_foreign_program();
  void kill_workers(int status, const std::string& why);
  void signal_all(int number);
  static std::string prefix(const Slot& slot);

  const RunArguments& arguments_;
  const Options options_;
  const Fd signals_;
  const OutputWriter writer_;
  const WorkerLogs logs_{arguments_.torchrun.logs, arguments_.torchrun.rdzv_id};
  CoordinatorHandle coordinator_;
  std::optional<RunFolder> run_folder_;
  std::optional<metrics::Server> metrics_;
  checkpoint::MemoryServer memory_;
  Variables sizes_;  ///< Those that have changed since the job has restarted all of its workers.
  ForkServer fork_server_{arguments_.command, writer_,
                          arguments_.has_fork_server&& arguments_.max_restarts > 0};
  std::list<Slot> slots_;
  LauncherObserver* observer_ = nullptr;

  JobState job_{WorkerStatus::of(options_)};
  RestartPolicy restart_policy_{arguments_, options_, job_, coordinator_};
  bool expects_newcomers_ = true;  ///< What this launcher last told its own coordinator.
  ForeignProgramWatch foreign_program_{options_.join_timeout};
  std::optional<Clock::time_point> kill_at_;  ///< When all remaining workers are killed.
};

}  // namespace regroup::tools
