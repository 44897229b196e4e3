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

struct Rules {
  Menu menu;
  int faults = INT_MAX;
  Duration patience = std::chrono::minutes(5);
  bool reckless = false;
  bool keeps_survivor = false;
};

/// Deals one launch its faults, a burst at a time, and lets the job become whole in between. It
/// enters them in the summary, with any hang and any death that they do not explain.
class ChaosDriver : public LauncherObserver {
 public:
  ChaosDriver(const Rules& rules, int restarts, std::filesystem::path run_dir, Summary& summary);

  /// The value for FaultBoard::variable.
  std::string board() const { return board_.name(); }

  Duration observe(std::span<const Process* const> workers, Service& coordinator) override;
  bool on_exit(const Process& worker, const Exit& exit, bool job_is_over) override;
  bool wants_launcher_dead() const override { return is_orphaned_; }
  void observe_orphans(const Options& job) override;
  void on_interruption() override;
  std::string objection() const override { return objection_; }

  /// Call when the launcher has returned. Says whether a burst gave the job cause to stop.
  bool conclude();

  /// Whether a fault has hit a rank after its last call, which a job cannot make up for.
  bool has_struck_at_the_end() const { return has_finished_ && killed_at_ >= furthest_call_; }

  /// The committed steps that its last burst may have cost.
  std::int64_t steps_at_risk() const { return steps_at_risk_; }

 private:
  using Clock = std::chrono::steady_clock;
  using Workers = std::span<const Process* const>;

  /// A blow that has been dealt, and has yet to fire.
  struct Pending {
    Blow blow;
    std::size_t slot = 0;                       ///< On the board.
    std::optional<Clock::time_point> due = {};  ///< Of a signal.
  };

  /// A rank that has exited with 0, but has not finished.
  struct Deserter {
    int pid = 0;
    Rank rank = 0;
    std::int64_t step = 0;  ///< The furthest, then.
  };

  void rest();
  void strike(Service& coordinator);
  void collect();
  void send_signals(Workers workers, Service& coordinator);
  void strike_job(const Blow& blow, Workers workers, Service& coordinator);
  bool comes_too_late(const Process& victim) const;
  void count(const Blow& blow, int victim, bool in_recovery);
  void settle(Workers workers, Service& coordinator);
  bool withdraw();
  void watch();
  void object(Finding finding);
  Duration pause() const;
  bool has_advanced(int steps) const;
  std::int64_t faults_left() const { return rules_.faults - summary_.total().fired; }

  const Rules rules_;
  const std::filesystem::path run_dir_;
  Summary& summary_;
  FaultBoard board_;
  int restarts_left_;
  int survivor_ = 0;
  std::set<int> doomed_;  ///< Workers that a fault is to end.
  std::optional<Deserter> deserter_;
  std::string objection_;
  std::optional<decltype(WorkerStatus::reached)> killed_at_;  ///< The furthest of the doomed.
  decltype(WorkerStatus::reached) furthest_call_{};
  std::optional<Clock::time_point> paused_until_;
  std::optional<Blow> preemption_;  ///< Its victim has begun a long computation.
  bool has_finished_ = false;
  bool is_orphaned_ = false;
  bool is_stopping_ = false;
  std::int64_t steps_at_risk_ = 0;

  Burst burst_;
  bool striking_ = false;  ///< From a burst's dealing until the job is whole again.
  std::list<Pending> pending_;
  int fired_ = 0;  ///< In this burst.
  int steps_to_settle_ = 0;
  bool may_stop_ = false;
  bool needs_no_state_ = false;  ///< The burst was allowed as no member had begun to compute.
  bool has_damaged_ = false;
  std::int64_t damages_before_ = 0;  ///< As the coordinator had counted them.
  bool is_short_ = false;            ///< The job trains, but lacks ranks that it could have.

  FaultBoard::Progress progress_ = board_.progress();
  FaultBoard::Progress mark_;  ///< At the last fault, or at the start of the calm.
  Clock::time_point now_ = Clock::now();
  Clock::time_point marked_at_ = now_;
  Clock::time_point advanced_at_ = now_;
  Duration step_time_{};
};

}  // namespace regroup::tools::chaos
