// Every way in which a member or a launcher can end, against two rules: state that was complete in
// memory is on disk afterwards, and status 0 means that the job has finished. No job here is given
// a checkpoint folder, unless its test is about that folder.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>
#include <regex>
#include <thread>

#include "recovery/job/step_watch.hpp"
#include "tests/chaos/scenario.hpp"

namespace regroup::chaos {
namespace {

using testing::Contains;
using testing::HasSubstr;
using testing::Not;

const Words one_copy{"--replicas", "1"};
const Words in_runs_of_four{"--run-length", "4", "--rewound-runs", "1"};
const Environment short_timeouts{{"REGROUP_HEARTBEAT_TIMEOUT", "1s"}, {"REGROUP_OP_TIMEOUT", "1s"}};

/// Microbatch 20 is of step 7, since the batch ramps up.
const Words bad_sample{"--bad-sample", "20"};

std::string explain(Scenario& job) {
  Process& process = job.start({program("regroup"), "explain", "run"});
  EXPECT_EQ(process.wait(), 0);
  return process.output();
}

/// How `regroup explain` ends its first line for a job that has finished.
constexpr const char* called_finished = "; finished";

void expect_not_finished(Scenario& job) {
  EXPECT_NE(job.journals().ending(), Terminated::Reason::finished);
  EXPECT_THAT(explain(job), Not(HasSubstr(called_finished)));
}

/// Expects that the last committed step is saved. The job is then launched again as its log
/// advises, with no fault, and must go on from that step to the right result.
void expect_nothing_lost(Scenario& job) {
  const std::int64_t step = job.last_step();
  ASSERT_GT(step, 0);
  ASSERT_EQ(job.saved_step(), step);
  std::smatch folder;
  const std::string output = job.output();
  ASSERT_TRUE(std::regex_search(output, folder, std::regex("give --checkpoint-dir '(.*)'")));

  const std::size_t earlier = job.commits().size();
  job.config = {.workers = job.config.workers,
                .flags = {"--checkpoint-dir", folder[1]},
                .program = job.config.program};
  job.launch();
  job.await_step(step + 1);
  job.expect_success();
  EXPECT_EQ(job.commits().at(earlier).step, step + 1);
}

void expect_stop_with_nothing_lost(Scenario& job, int status = 75) {
  job.expect_exit(status);
  expect_not_finished(job);
  expect_nothing_lost(job);
}

// Exceptions.

class BadSample : public testing::TestWithParam<std::tuple<int, int, int>> {};

TEST_P(BadSample, StopsTheJobBeforeItHasCostALastCopy) {
  const auto [workers, replicas, restarts] = GetParam();
  Scenario job({.workers = workers,
                .restarts = restarts,
                .flags = {"--replicas", std::to_string(replicas)},
                .extra_args = bad_sample});
  job.launch();
  job.expect_exit(75);
  EXPECT_THAT(explain(job), HasSubstr("a truncated image"));
  expect_nothing_lost(job);
}

INSTANTIATE_TEST_SUITE_P(WorkersReplicasRestarts, BadSample,
                         testing::Combine(testing::Values(1, 2, 4), testing::Values(1, 2),
                                          testing::Values(0, 3)));

TEST(Exception, OfTheOnlyHolderOfAShardIsSurvivedByAHandOver) {
  Scenario job({.flags = one_copy, .extra_args = {"--throw-at", "5"}});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{4, 3}));
}

TEST(Exception, ThatTheProgramCatchesStillLeavesACheckpoint) {
  for (const int workers : {1, 3}) {
    Scenario job(
        {.workers = workers, .flags = one_copy, .extra_args = bad_sample + Words{"--catch", "1"}});
    job.launch();
    // A single rank has ended by its own choice. With several, the other ranks still have steps to
    // do.
    EXPECT_EQ(job.launcher().wait(), workers == 1 ? 0 : 75);
    expect_nothing_lost(job);
  }
}

TEST(Exception, ThatNothingCatchesStillLeavesACheckpoint) {
  for (const int workers : {1, 3}) {
    Scenario job({.workers = workers,
                  .flags = one_copy,
                  .environment = {{"UNGUARDED", "1"}},
                  .extra_args = bad_sample});
    job.launch();
    EXPECT_EQ(job.launcher().wait(), 75);
    EXPECT_THAT(job.output(), HasSubstr("terminate called"));
    expect_nothing_lost(job);
  }
}

TEST(Exception, OutOfMemoryGetsOneMoreTryInTheSameProcess) {
  for (const int times : {1, 2}) {
    Scenario job({.extra_args = {"--oom-at", "5", "--times", std::to_string(times)}});
    job.launch();
    job.expect_success();
    EXPECT_THAT(job.journals().evidence(Cause::application, 3),
                Contains(HasSubstr("tries once more")));
    EXPECT_EQ(job.worlds().back(), times == 1 ? 4 : 3);
  }
}

TEST(Exception, InAClosingSectionLeavesOnlyThatSectionToRedo) {
  Scenario job({.workers = 1, .inject = "throw@step=13,point=section"});
  job.launch();
  job.expect_exit(75);
  EXPECT_EQ(job.saved_step(), 12);
}

TEST(Exception, InACommitHookOfEveryRankLeavesThatStepSaved) {
  Scenario job({.flags = one_copy, .extra_args = {"--bad-hook-at", "5"}});
  job.launch();
  expect_stop_with_nothing_lost(job);
}

TEST(Exit, InACommitHookLeavesThatStepSaved) {
  Scenario job({.workers = 1, .extra_args = {"--bad-hook-at", "5", "--hook-exits", "1"}});
  job.launch();
  job.expect_exit(1);
  EXPECT_EQ(job.saved_step(), 5);
}

/// One rank or all leave between two calls of run(), by an exception or by exit() with a status
/// that is not 0.
class FailureBetweenRuns : public testing::TestWithParam<std::tuple<int, bool>> {};

TEST_P(FailureBetweenRuns, StopsTheJobWithNothingLost) {
  const auto [how, by_all] = GetParam();
  Scenario job({.workers = 3,
                .flags = one_copy,
                .program = worker(12, in_runs_of_four),
                .extra_args = {"--exit-after", "8", "--exit-how", std::to_string(how), "--all-exit",
                               by_all ? "1" : "0"}});
  job.launch();
  expect_stop_with_nothing_lost(job);
}

INSTANTIATE_TEST_SUITE_P(Ways, FailureBetweenRuns,
                         testing::Values(std::tuple(-1, false), std::tuple(-1, true),
                                         std::tuple(3, false), std::tuple(3, true),
                                         std::tuple(2, false), std::tuple(2, true)));

TEST(Overwriting, BetweenRunsAndThenFailingLeavesWhatMemoryHoldsWithAWarning) {
  Scenario job({.workers = 1,
                .program = worker(12, {"--run-length", "4"}),
                .extra_args = {"--exit-after", "8"}});
  job.launch();
  expect_stop_with_nothing_lost(job, 1);
  EXPECT_THAT(job.output(), HasSubstr("which may be half done"));
}

TEST(CleanExit, OfOneRankBetweenRunsStopsTheJob) {
  // A rank that returns from main() has destroyed its state before the job can ask for it, so that
  // case needs a second copy.
  for (const auto& [how, replicas] : {std::pair("0", "1"), std::pair("-2", "2")}) {
    Scenario job({.workers = 3,
                  .flags = {"--replicas", replicas},
                  .environment = {{"REGROUP_HEARTBEAT_TIMEOUT", "2s"}},
                  .program = worker(12, in_runs_of_four),
                  .extra_args = {"--exit-after", "8", "--exit-how", how}});
    job.launch();
    expect_stop_with_nothing_lost(job);
  }
}

TEST(Mismatch, OfOperationsEndsTheJobWithItsLastStepSaved) {
  Scenario job({.flags = one_copy, .extra_args = {"--mismatch-at", "6"}});
  job.launch();
  expect_stop_with_nothing_lost(job, 1);
}

// Signals.

class Stopping : public testing::TestWithParam<int> {};

TEST_P(Stopping, SignalToTheLauncherSavesInANewFolder) {
  Scenario job({.program = worker(0)});
  job.launch();
  job.await_step(20);
  job.launcher().signal(GetParam());
  expect_stop_with_nothing_lost(job);
}

INSTANTIATE_TEST_SUITE_P(Signals, Stopping, testing::Values(SIGTERM, SIGINT, SIGHUP));

TEST(StopWithNoStepBoundary, AnotherThreadSavesTheLastCommit) {
  Scenario job({.inject = "hang@rank=1,step=6,point=collective",
                .flags = one_copy + Words{"--grace-period", "4s"}});
  job.launch();
  job.await_injections();
  job.launcher().signal(SIGTERM);
  expect_stop_with_nothing_lost(job);
}

TEST(StopWithNoStepBoundary, SavesThoughARankStaysBetweenRuns) {
  Scenario job({.workers = 3,
                .flags = one_copy + Words{"--grace-period", "4s"},
                .program = worker(12, in_runs_of_four),
                .extra_args = {"--exit-after", "8", "--exit-how", "-3"}});
  job.launch();
  job.await_output("stays between runs");
  job.launcher().signal(SIGTERM);
  expect_stop_with_nothing_lost(job);
}

TEST(StopWithNoStepBoundary, SavesWithoutOurLauncher) {
  Scenario job({.workers = 2,
                .inject = "hang@rank=0,step=6;hang@rank=1,step=6",
                .environment = {{"REGROUP_GRACE_PERIOD", "4s"}, {"REGROUP_REPLICAS", "1"}}});
  const std::vector<Process*> ranks = job.start_ranks();
  job.await_injections(2);
  for (Process* rank : ranks) rank->signal(SIGTERM);
  for (Process* rank : ranks) EXPECT_EQ(rank->wait(), 75);
  expect_nothing_lost(job);
}

TEST(StopWithNoStepBoundary, ACopyThatIsStuckInItsUpdateIsNotSaved) {
  Scenario job(
      {.workers = 1, .inject = "hang@step=6,point=update", .flags = {"--grace-period", "1s"}});
  job.launch();
  job.await_injections();
  job.launcher().signal(SIGTERM);
  job.expect_exit(75);
  EXPECT_LT(job.saved_step(), 6);  // It is from memory.
}

// Silence.

TEST(Silence, OfAllWorkersIsWaitedOut) {
  Scenario job({.environment = {{"REGROUP_HEARTBEAT_TIMEOUT", "500ms"}}, .program = worker(0)});
  job.launch();
  job.await_world(4);
  const std::set<pid_t> workers = job.pids_at(1);
  for (const pid_t pid : workers) ::kill(pid, SIGSTOP);
  job.await_output(phrase::waiting_for_silent);
  for (const pid_t pid : workers) ::kill(pid, SIGCONT);
  job.await_step(job.last_step() + 20);
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{4}));
}

TEST(Silence, OfALastCopyEndsInEvictionAndTheEvictedMemberSaves) {
  Scenario job({.inject = "freeze@rank=1,step=6",
                .flags = one_copy + no_snapshots + Words{"--join-timeout", "3s"},
                .environment = {{"REGROUP_HEARTBEAT_TIMEOUT", "1s"}}});
  job.launch();
  EXPECT_NE(job.launcher().wait(), 0);
  expect_nothing_lost(job);
}

TEST(Silence, OfTheOnlyDonorInARepairIsWaitedOut) {
  Scenario job({.workers = 2,
                .inject = "kill@rank=1,step=5;freeze@point=donate",
                .restarts = 1,
                .environment = {{"REGROUP_HEARTBEAT_TIMEOUT", "500ms"},
                                {"HIGH_AVAILABILITY", "retry,recover"}}});
  job.launch();
  job.await_output(phrase::waiting_for_silent);
  job.signal_rank(0, SIGCONT);
  job.expect_success();
}

TEST(StepWatch, DoesNotCountAPauseOfTheProcess) {
  using namespace std::chrono_literals;
  StepWatch watch(8ms);
  watch.begin_step();
  watch.begin_step();
  for (int checks = 0; checks <= 9; ++checks) {
    std::this_thread::sleep_for(10ms);
    EXPECT_EQ(watch.is_stuck(0), checks == 9);
  }
}

TEST(HangOfAll, IsNoticedWithStacksAndEndsWithACheckpoint) {
  Scenario job({.workers = 2,
                .inject = "hang@rank=0,step=6;hang@rank=1,step=6",
                .environment = short_timeouts});
  job.launch();
  job.expect_exit(75);
  EXPECT_THAT(explain(job), HasSubstr("every rank has been stuck in step 6"));
  EXPECT_EQ(job.journals().stacks().size(), 2U);
  expect_nothing_lost(job);
}

TEST(HangOfALastCopy, EndsWithACheckpoint) {
  Scenario job({.inject = "hang@rank=2,step=6", .flags = one_copy, .environment = short_timeouts});
  job.launch();
  expect_stop_with_nothing_lost(job);
}

// Newcomers and the launcher.

Words under_shell(const std::string& script, const Words& command) {
  return Words{"sh", "-c", script} + command;
}

TEST(HealthyJob, OutlivesAReplacementThatExitsWithTwo) {
  Scenario job({.inject = "kill@rank=1,step=5", .restarts = 2});
  job.config.program =
      under_shell(R"([ "$TORCHELASTIC_RESTART_COUNT" = 0 ] || exit 2; exec "$0" "$@")", worker(0));
  job.launch();
  job.await_output("exited with status 2", 2);
  job.await_step(job.last_step() + 20);
  job.config.program = worker(0);
  job.expect_success();
}

TEST(HealthyJob, OutlivesAReplacementThatNeverJoins) {
  Scenario job({.inject = "kill@rank=1,step=5", .restarts = 1});
  job.config.program = under_shell(
      R"([ "$TORCHELASTIC_RESTART_COUNT" = 0 ] || exec sleep 600; exec "$0" "$@")", worker());
  job.launch();
  job.config.program = worker();
  job.expect_success();
}

TEST(HealthyJob, OutlivesItsLauncherAndGoesOnPrinting) {
  Scenario job({.workers = 2, .program = worker(0), .extra_args = {"--chatter", "1"}});
  Process& launcher = job.launch();
  job.await_step(5);
  launcher.signal(SIGKILL);
  launcher.wait();
  job.await_output("computing step " + std::to_string(job.last_step() + 100) + "\n");
  job.finish();
  await("the workers' end", [&] { return launcher.session().empty(); });
  job.expect_reference_result();
}

TEST(HealthyJob, RecoversWhileNobodyReadsItsOutput) {
  Scenario job({.inject = "kill@rank=1,step=5",
                .prefix = {"sh", "-c", R"(mkfifo pipe; exec 3<>pipe; exec "$0" "$@" >pipe 2>&1)"}});
  job.config.program = under_shell(R"(yes | head -c 1M; exec "$0" "$@")", worker());
  job.launch();
  await("the result", [&] { return std::filesystem::exists(job.folder() / "result"); });
  job.config.program = worker();
  job.expect_reference_result();
  EXPECT_EQ(job.worlds(), (std::vector{4, 3}));
}

TEST(KilledWorker, HasItsLastLinesInTheLog) {
  Scenario job(
      {.workers = 2, .inject = "kill@rank=1,step=5,point=vote", .extra_args = {"--chatter", "1"}});
  job.launch();
  job.expect_success();
  EXPECT_THAT(job.output(), HasSubstr("[1] computing step 5\n"));
}

// Statuses.

class DeathAfterTheLastCall : public testing::TestWithParam<const char*> {};

TEST_P(DeathAfterTheLastCall, IsNeverCalledFinished) {
  Scenario job({.inject = GetParam(), .environment = {{"REGROUP_HEARTBEAT_TIMEOUT", "1s"}}});
  job.launch();
  job.expect_exit(1);
  job.expect_reference_result();
  EXPECT_EQ(job.journals().ending(), Terminated::Reason::failed);
  EXPECT_THAT(explain(job),
              HasSubstr("failed: a rank has failed before its first call or after its last"));
}

INSTANTIATE_TEST_SUITE_P(Faults, DeathAfterTheLastCall,
                         testing::Values("kill@rank=0,point=finish", "kill@rank=2,point=finish",
                                         "freeze@rank=1,point=finish"));

TEST(Status, IsNotZeroIfEveryRankExitsWithZeroInAStep) {
  Scenario job({.workers = 1, .extra_args = {"--exit-at", "5"}});
  job.launch();
  job.expect_exit(75);
  expect_not_finished(job);
}

TEST(Status, OfAFinishedJobIsZeroAndItLeavesNoFolder) {
  Scenario job({.inject = "kill@rank=0,step=5"});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.saved_step(), 0);
  EXPECT_EQ(job.journals().ending(), Terminated::Reason::finished);
  EXPECT_THAT(explain(job), HasSubstr(called_finished));
}

}  // namespace
}  // namespace regroup::chaos
