#pragma once

#include <chrono>
#include <list>
#include <optional>
#include <string>

#include "tools/launcher/coordinator_handle.hpp"
#include "tools/launcher/observer.hpp"
#include "tools/launcher/process.hpp"
#include "tools/launcher/run_folder.hpp"
#include "tools/metrics/server.hpp"
#include "tools/run_command.hpp"

namespace regroup::tools {

/// Starts one node's workers, and sees them to their end. What it knows of the job, they tell it.
class Launcher {
 public:
  /// `options` are those that the workers will read from their environment. The coordinator runs
  /// in this process if it has an address to `listen` on.
  Launcher(const RunArguments& arguments, Options options, const std::optional<Address>& listen);

  /// Returns the exit status, once no worker is left.
  int run(LauncherObserver* observer = nullptr);

  bool any_failed() const noexcept { return any_failed_; }

 private:
  using Clock = std::chrono::steady_clock;
  using Reason = Terminated::Reason;
  using Reached = decltype(WorkerStatus::reached);

  /// A dead worker's wish for a successor. The coordinator keeps the budget of a job of many nodes.
  struct Petition {
    std::string death;
    Clock::time_point since;
    bool is_left_behind = false;  ///< The job has evicted it, and may be out of reach for long.
    bool is_joint = false;        ///< It goes with that of another worker that was left behind.
    CoordinatorHandle::Reply reply = {};
    Clock::time_point ask_at = {};
  };

  /// A place for a worker on this machine. A restarted worker gets the dead one's.
  struct Slot {
    int local_rank = 0;
    /// The next worker's RANK: that of the last one that had a rank in this slot, if any has.
    Rank rank = 0;
    std::optional<Rank> initial_member;  ///< Until a process in it has joined the job.
    int restarts = 0;
    int early_deaths = 0;
    std::optional<Petition> petition = {};
    std::optional<Clock::time_point> start_at = {};
    std::optional<Clock::time_point> kill_at = {};
    std::optional<Clock::time_point> stopped_since = {};
    CoordinatorHandle::Reply membership = {};  ///< The job's status, while its worker is stopped.
    MemberId asked_about = MemberId::none;
    std::optional<Process> process = {};

    bool in_use() const noexcept { return process || start_at || petition; }
    bool has_member() const noexcept { return process && process->ipc.news().joined; }
  };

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
  void pursue(Slot& slot, Petition& petition);
  std::optional<bool> await_answer(Petition& petition);
  void restart(Slot& slot, const std::string& death);
  void give_up_on(Slot& slot);
  bool can_use_workers() const;
  bool may_restart() const { return restarts_left_ > 0 && can_use_workers(); }
  bool is_finisher(const Slot& slot) const;
  void read_status(const Service::Status& status);
  bool serves_others();
  void update_job();
  void kill_workers(int status, const std::string& why);
  void signal_all(int number);
  static std::string prefix(const Slot& slot);
  int exit_status() const;

  const RunArguments& arguments_;
  const Options options_;
  const Fd signals_;
  const OutputWriter writer_;
  CoordinatorHandle coordinator_;
  std::optional<RunFolder> run_folder_;
  std::optional<metrics::Server> metrics_;
  std::list<Slot> slots_;
  LauncherObserver* observer_ = nullptr;

  WorkerStatus latest_;  ///< From any worker that has joined.
  int restarts_left_;
  std::optional<Clock::time_point> left_behind_at_;
  std::optional<bool> may_return_;  ///< The answer to that petition.
  bool expects_newcomers_ = true;
  bool stopping_ = false;
  std::optional<Clock::time_point> kill_at_;

  std::optional<Reason> outcome_;
  std::optional<int> forced_status_;
  bool any_saved_ = false;
  bool any_stepped_ = false;
  bool any_deserted_ = false;  ///< A rank has exited with 0 in the middle of a call.
  bool any_failed_ = false;
  bool any_misused_ = false;          ///< A worker has exited with 2.
  Reached furthest_{};                ///< Of any worker, or the job's end.
  std::optional<Reached> failed_at_;  ///< The furthest that a rank came before it died.
};

}  // namespace regroup::tools
