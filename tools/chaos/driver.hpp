#pragma once

#include <chrono>
#include <climits>
#include <filesystem>
#include <list>
#include <set>

#include "src/trace/status.hpp"
#include "tools/chaos/schedule.hpp"
#include "tools/chaos/summary.hpp"
#include "tools/launcher/observer.hpp"

namespace regroup::tools::chaos {

struct Settings {
  FaultMix mix;
  int max_faults = INT_MAX;
  Duration hang_timeout = std::chrono::minutes(5);
  bool reckless = false;
  bool keeps_survivor = false;
};

/// Deals one launch its faults, a burst at a time, and lets the job become whole in between. It
/// enters them in the summary, with any hang and any death that they do not explain.
class ChaosDriver : public LauncherObserver {
 public:
  ChaosDriver(const Settings& settings, int restarts, std::filesystem::path run_dir,
              Summary& summary);

  /// The value for FaultBoard::variable.
  std::string board() const { return board_.name(); }

  Duration observe(std::span<const Process* const> workers, Service& coordinator) override;
  bool on_exit(const Process& worker, const Exit& exit, bool job_is_over) override;
  bool wants_launcher_dead() const override { return wants_launcher_dead_; }
  void observe_orphans(const Options& job) override;
  void on_interruption() override;
  std::string failure() const override { return failure_; }

  /// Call when the launcher has returned. Says whether a burst gave the job cause to stop.
  bool finish();

  /// Whether a fault has hit a rank after its last call, which a job cannot make up for.
  bool has_killed_after_last_call() const { return has_finished_ && killed_at_ >= furthest_call_; }

  /// The committed steps that its last burst may have cost.
  std::int64_t steps_at_risk() const { return steps_at_risk_; }

 private:
  using Clock = std::chrono::steady_clock;
  using Workers = std::span<const Process* const>;

  /// A blow that has been dealt, and has yet to fire.
  struct Pending {
    PlannedFault fault;
    std::size_t slot = 0;                       ///< On the board.
    std::optional<Clock::time_point> due = {};  ///< Of a signal.
  };

  /// A rank that has exited with 0, but has not finished.
  struct EarlyExit {
    int pid = 0;
    Rank rank = 0;
    std::int64_t step = 0;  ///< The furthest, then.
  };

  void draw_next_burst();
  void start_burst(Service& coordinator);
  void collect_fired();
  void send_signals(Workers workers, Service& coordinator);
  void inject_job_wide(const PlannedFault& fault, Workers workers, Service& coordinator);
  bool would_lose_start_up_state(const Process& victim) const;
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
  Summary& summary_;
  FaultBoard board_;
  int restarts_left_;
  int survivor_ = 0;
  std::set<int> victims_;  ///< Workers that a fault is to end.
  std::optional<EarlyExit> early_exit_;
  std::string failure_;
  std::optional<Reached> killed_at_;  ///< The furthest of the doomed.
  Reached furthest_call_{};
  std::optional<Clock::time_point> paused_until_;
  std::optional<PlannedFault> preemption_;  ///< Its victim has begun a long computation.
  bool has_finished_ = false;
  bool wants_launcher_dead_ = false;
  bool is_stopping_ = false;
  std::int64_t steps_at_risk_ = 0;

  Burst burst_;
  bool is_in_burst_ = false;  ///< From a burst's dealing until the job is whole again.
  std::list<Pending> pending_;
  int fired_ = 0;  ///< In this burst.
  int steps_to_settle_ = 0;
  bool may_stop_ = false;
  bool needs_no_state_ = false;  ///< The burst was allowed as no member had begun to compute.
  bool has_damaged_ = false;
  std::int64_t damages_before_ = 0;  ///< As the coordinator had counted them.
  bool lacks_ranks_ = false;         ///< The job trains, but lacks ranks that it could have.

  FaultBoard::Progress progress_ = board_.progress();
  FaultBoard::Progress baseline_;  ///< At the last fault, or at the start of the calm.
  Clock::time_point now_ = Clock::now();
  Clock::time_point baseline_at_ = now_;
  Clock::time_point advanced_at_ = now_;
  Duration step_time_{};
};

}  // namespace regroup::tools::chaos
