#pragma once

#include <chrono>
#include <climits>
#include <filesystem>
#include <list>
#include <set>

#include "src/trace/status.hpp"
#include "tools/chaos/disk.hpp"
#include "tools/chaos/schedule.hpp"
#include "tools/chaos/summary.hpp"
#include "tools/launcher/observer.hpp"

namespace regroup::tools::chaos {

/// The options of `regroup chaos` that decide which faults are injected.
struct Settings {
  FaultMix mix;
  int max_faults = INT_MAX;
  Duration hang_timeout = std::chrono::minutes(5);
  /// Also injects faults that the job cannot survive.
  bool reckless = false;
  /// Never ends the first worker, and records its resource use after each burst.
  bool keeps_survivor = false;
  /// The program that serves as the lease store of a job on hosts, if not its checkpoint folder.
  std::string etcd;
};

/// Injects faults into one launch of a job, a burst at a time, and lets the job recover fully
/// between bursts. It enters the faults in the summary, together with any hang and any death that
/// they do not explain. It runs on the launcher's thread.
class ChaosDriver : public LauncherObserver {
 public:
  /// `disk` is null unless faults are to strike the checkpoint folder.
  ChaosDriver(const Settings& settings, int restarts, std::filesystem::path run_dir, Disk* disk,
              Summary& summary);

  /// The value for FaultBoard::variable.
  std::string board() const { return board_.name(); }

  Duration observe(std::span<const Process* const> workers, Service& coordinator) override;
  bool on_exit(const Process& worker, const Exit& exit, bool job_is_over) override;
  bool wants_launcher_dead() const override { return wants_launcher_dead_; }
  void observe_orphans(const Options& job) override;
  void on_interruption() override;
  std::string failure() const override { return failure_; }

  /// Call this when the launcher has returned. Returns whether the last burst was a reason for the
  /// job to stop with a checkpoint.
  bool finish();

  /// Whether a fault has killed a rank after its last call of the library. No other rank can redo
  /// that work, so the job rightly fails.
  bool has_killed_after_last_call() const { return has_finished_ && killed_at_ >= furthest_call_; }

  /// Whether the faults have used up the restarts before the launch could commit a step. The job
  /// may then end, which loses nothing.
  bool has_starved_start() const { return lacks_restart_ && board_.progress().commits == 0; }

  /// Whether a fault has ended a rank or an operation before the program's first step or section. A
  /// program that communicates that early may not be able to recover yet, and has nothing to lose.
  bool has_struck_too_early() const {
    return (has_early_victim_ || has_early_abort_) && !board_.progress().transacts;
  }

  /// Whether the best checkpoint before the last burst was that of step 0, which is never written
  /// to disk, since a new launch makes the same state.
  bool had_only_first_state() const noexcept { return had_only_first_state_; }

  /// How many committed steps the last burst may have cost.
  std::int64_t steps_at_risk() const;

 private:
  using Clock = std::chrono::steady_clock;
  using Workers = std::span<const Process* const>;

  /// A fault of the current burst that has not fired yet.
  struct Pending {
    PlannedFault fault;
    std::size_t slot = 0;                       ///< Its slot on the fault board.
    std::optional<Clock::time_point> due = {};  ///< When to send it, if it is a signal.
  };

  /// A rank that has exited with 0 without finishing the job.
  struct EarlyExit {
    int pid = 0;
    Rank rank = 0;
    std::int64_t step = 0;  ///< The furthest committed step at the time of the exit.
  };

  /// A fault of the disk. It counts as fired only once it has cost the job a write.
  struct DiskFault {
    PlannedFault fault;
    std::int64_t due_step = 0;  ///< The step of the next periodic checkpoint.
    Clock::time_point ends_by;
  };

  /// What the faults of this burst have done to the job's members.
  struct Losses {
    int spare_copies = 0;  ///< Before the burst.
    int sudden = 0;        ///< Members that were lost or damaged with no chance to hand over.
    int orderly = 0;

    bool may_have_taken_last_copy() const { return sudden > 0 && sudden + orderly > spare_copies; }
  };

  void draw_next_burst();
  void start_burst(Service& coordinator);
  void collect_fired();
  void send_signals(Workers workers, Service& coordinator);
  void inject_job_wide(const PlannedFault& fault, Workers workers, Service& coordinator);
  bool would_lose_start_up_state(const Process& victim) const;
  void begin_disk_fault(const PlannedFault& fault, Service& coordinator);
  void end_disk_fault();
  void count_fired(const PlannedFault& fault, int victim, bool in_recovery);
  void start_delays();
  void judge_burst();
  void note_fired(const PlannedFault& fault, int victim, bool in_recovery);
  void try_finish_burst(Workers workers, Service& coordinator);
  bool withdraw();
  void track_progress();
  void fail(Finding finding);
  Duration time_to_next_check() const;
  bool has_advanced(int steps) const;
  std::int64_t faults_left() const { return settings_.max_faults - summary_.total().fired; }

  const Settings settings_;
  const std::filesystem::path run_dir_;
  Disk* const disk_;
  Summary& summary_;
  FaultBoard board_;
  const std::int64_t earlier_step_ = summary_.step;  ///< The furthest of the earlier launches.
  int restarts_left_;
  bool lacks_restart_ = false;  ///< A worker has ended when no restart was left.
  int survivor_ = 0;
  std::set<int> victims_;     ///< The process ids of the workers that a fault is expected to end.
  std::set<int> terminated_;  ///< Those that got SIGTERM, which ends one that has no handler.
  /// Those that were told to leave in the start-up. Operations go on until a step lets them go.
  std::set<int> early_leavers_;
  std::set<int> paused_;  ///< Those that the latest pause has stopped.
  std::optional<EarlyExit> early_exit_;
  std::string failure_;
  std::optional<Reached> killed_at_;  ///< The furthest that a victim had come.
  Reached furthest_call_{};
  std::optional<Clock::time_point> paused_until_;
  /// A preemption whose victim has begun its long computation.
  std::optional<PlannedFault> preemption_;
  bool has_early_victim_ = false;
  bool has_early_abort_ = false;
  bool had_only_first_state_ = false;
  bool has_finished_ = false;
  bool wants_launcher_dead_ = false;
  bool is_stopping_ = false;

  Burst burst_;
  bool in_burst_ = false;  ///< From the start of a burst until the job has recovered.
  std::list<Pending> pending_;
  int fired_ = 0;  ///< The faults of this burst that have fired.
  int steps_to_settle_ = 0;
  Losses losses_;
  /// The board's count of redone steps, or nothing while the job may be catching up.
  std::optional<std::uint64_t> redone_before_;
  std::optional<DiskFault> disk_fault_;
  bool may_stop_ = false;
  /// The burst is survivable only while no member has computed anything.
  bool needs_no_state_ = false;
  bool has_damaged_ = false;
  std::int64_t damages_before_ = 0;  ///< The coordinator's count of memory faults before the burst.
  bool lacks_ranks_ = false;         ///< The job trains with fewer ranks than it could have.

  FaultBoard::Progress progress_ = board_.progress();
  FaultBoard::Progress baseline_;  ///< The progress at the last fault, or when the burst was drawn.
  Clock::time_point now_ = Clock::now();
  Clock::time_point baseline_at_ = now_;
  Clock::time_point advanced_at_ = now_;
  Duration step_time_{};
};

}  // namespace regroup::tools::chaos
