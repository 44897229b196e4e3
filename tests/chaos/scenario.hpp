#pragma once

#include <csignal>
#include <cstdint>
#include <list>
#include <set>

#include "src/trace/status.hpp"
#include "tests/chaos/journals.hpp"
#include "tests/chaos/phrases.hpp"
#include "tests/chaos/process.hpp"

namespace regroup::chaos {

inline const Words saving{"--checkpoint-dir", "saved"};
inline const Words no_snapshots{"--checkpoint-memory", "0"};

/// Gives workers that have no launcher the run folder "run", so that Scenario::journals() works.
inline const Environment with_run_folder{{"REGROUP_RUN_DIR", "run"}};

/// What Process::wait() returns for a process that SIGKILL has ended.
constexpr int killed = 128 + SIGKILL;

/// One line of a worker's step log.
struct Commit {
  std::int64_t step = 0;
  int generation = 0;
  int rank = 0;
  int world = 0;
  pid_t pid = 0;
  double loss = 0;
  double time = 0;
  /// The member that first held this rank's per-rank state. Only chaos_worker logs it.
  int first_holder = 0;
};

/// The command of chaos_worker, whose options worker.cpp lists. With 0 steps it goes on until
/// Scenario::finish().
Words worker(int steps = 12, const Words& options = {});

/// The command of regroup-train in exact mode, on a text that the scenario writes.
Words trainer(int steps, const Words& options = {});

/// The command of chaos_raw_worker, whose main() lists its arguments.
Words raw(const Words& arguments);

struct Config {
  int workers = 4;
  std::string inject = {};  ///< REGROUP_INJECT.
  int restarts = 0;
  Words flags = {};  ///< For `regroup run`.
  /// REGROUP_HEARTBEAT_TIMEOUT is 30s, and UCX keeps to loopback, unless this says otherwise.
  Environment environment = {};
  Words program = worker();
  Words extra_args = {};  ///< More options for the program, which the reference run does not get.
  Words prefix = {};      ///< Goes before `regroup run`, as "ip netns exec NAME" would.
};

/// A job of real processes in a temporary folder, which is their working directory:
///
///     Scenario job({.workers = 4, .inject = "kill@rank=2,step=5,point=vote"});
///     job.launch();
///     job.expect_success();
///     EXPECT_EQ(job.worlds(), (std::vector{4, 3}));
///
/// Every wait throws at its deadline. Output is printed if the test fails. Use it from one thread.
class Scenario {
 public:
  explicit Scenario(Config first = {});

  /// May be changed between launches.
  Config config;

  const Folder& folder() const noexcept { return folder_; }

  // Starting.

  /// Starts `regroup run`, with the run folder "run". Call it again to resume a job that has ended.
  Process& launch();
  Process& launcher() const;

  /// Starts one worker by itself, with these variables on top of the config's.
  Process& start_worker(const Environment& environment, const Words& prefix = {});

  /// Starts the config's workers with no launcher, so that rank 0 runs the coordinator. The first
  /// call of either adds WORLD_SIZE and a free MASTER_PORT to the config, unless it has them.
  std::vector<Process*> start_ranks();
  Process& start_rank(int rank);

  /// Starts a worker that joins the launcher's job with no rank, with more options.
  Process& add_worker(const Words& options = {}, Environment environment = {});

  /// Starts any command in the folder, with these variables on top of the config's.
  Process& start(const Words& command, Environment environment = {});

  // Steering.

  /// Runs `regroup ctl VERB run ARGUMENTS...` and returns its exit status.
  int ctl(const std::string& verb, const Words& arguments = {});

  /// Signals the process that has most lately committed a step as that rank, and returns its id.
  pid_t signal_rank(int rank, int number);

  /// Lets a worker(0) come to its end.
  void finish();

  // Watching.

  /// The output of all commands, one after the other.
  std::string output() const;
  void await_output(std::string_view text, int times = 1);

  /// What has happened so far. Prefer this to the output, unless a message is what is tested.
  Journals journals() const { return Journals(folder_ / "run"); }

  /// Waits until the coordinator has admitted the member with that id.
  void await_member(int member);
  void await_culprit(const Culprit& culprit);
  void await_failover();

  /// Waits until `condition` holds for journals(). `what` names it in the failure.
  void await_journals(const std::string& what,
                      const std::function<bool(const Journals&)>& condition);

  /// What `regroup status` would show. It is empty until the launcher's job has a coordinator.
  trace::Status status() const;
  void await_status(const std::string& what,
                    const std::function<bool(const trace::Status&)>& condition);

  /// Waits until that many faults of the config's `inject` have fired.
  void await_injections(int count = 1) { await_output(phrase::injection, count); }

  /// How often the launchers have started a replacement for a dead worker.
  int restarts() const { return occurrences(output(), phrase::restart); }

  /// Waits until some member has committed that step, or a later one.
  void await_step(std::int64_t step);

  /// Waits until every rank of a world of that size has committed a step in a generation from
  /// `generation` on, which is the job's latest. Returns that generation.
  int await_world(int world, int generation = 0);

  /// Every step that any member has logged as committed, in the order of time.
  std::vector<Commit> commits() const;
  std::int64_t last_step() const;

  /// The world sizes at which steps were committed, in order and without repeats.
  std::vector<int> worlds() const;

  /// The processes that have committed that step.
  std::set<pid_t> pids_at(std::int64_t step) const;

  /// The furthest step that has a whole checkpoint anywhere beneath the folder, or 0.
  std::int64_t saved_step() const;

  // Judging.

  /// Waits for the launcher, and expects that status, every injection fired, no process left, and
  /// expect_sound_history().
  void expect_exit(int status);

  /// finish(), expect_exit(0) and expect_reference_result().
  void expect_success();

  /// For workers with no launcher: finish(), and expects those statuses, every injection fired and
  /// expect_sound_history().
  void expect_statuses(const std::vector<Process*>& workers, const std::vector<int>& wanted);

  void expect_injections_fired() const;

  /// Expects that no worker has found its state wrong, that no step is missing, and that each
  /// member has committed each step once, unless the journals show a roll-back.
  void expect_sound_history() const;

  /// The same for a job that has left no journals, so the caller must say if it has rolled back.
  void expect_sound_history(const std::function<bool()>& has_rolled_back) const;

  /// Expects that every step's loss and the file "result" have the same bits as in a run with no
  /// fault, on the fewest ranks that fill the mesh.
  void expect_reference_result() const;

 private:
  void await_while_running(const std::string& what, const std::function<bool()>& condition);

  Folder folder_;
  std::list<Process> processes_;
  Process* launcher_ = nullptr;
};

}  // namespace regroup::chaos
