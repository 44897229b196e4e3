// Failures that users of other collective libraries often report. The manual lists them, together
// with a few that other files test.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

#include "tests/chaos/scenario.hpp"

namespace regroup::chaos {
namespace {

using testing::HasSubstr;

Words early_exit(const std::string& name) { return raw({"early-exit", name}); }

/// The words to put before a command to run it under that ulimit.
Words under_limit(const std::string& limit) {
  return {"sh", "-c", "ulimit " + limit + R"( && exec "$@")", "sh"};
}

void expect_printed(const Scenario& job, const std::string& text, int times = 1) {
  EXPECT_EQ(occurrences(job.output(), text), times) << text;
}

class CommonFailureOnEachTransport : public testing::TestWithParam<std::string> {
 protected:
  static Config on_transport(Config config) {
    config.environment["REGROUP_TRANSPORT"] = GetParam();
    return config;
  }
};

INSTANTIATE_TEST_SUITE_P(BothTransports, CommonFailureOnEachTransport,
                         testing::Values("auto", "ucx"),
                         [](const auto& test) { return test.param; });

// Ranks that leave others waiting.

TEST_P(CommonFailureOnEachTransport, AMemberOfTwoGroupsExitsWhileItsPeersWaitInDifferentOnes) {
  Scenario job(on_transport({.workers = 3, .program = early_exit("two-groups")}));
  job.launch();
  job.expect_exit(0);
  expect_printed(job, "aborted in group [0,1]");
  expect_printed(job, "aborted in group [0,2]");
  expect_printed(job, "recovered, as rank 0 (member 1) died", 2);
  expect_printed(job, "group world counts 2", 2);
}

TEST_P(CommonFailureOnEachTransport, APeerExitsBeforeASubgroupsFirstCollective) {
  Scenario job(on_transport({.workers = 3, .program = early_exit("exit-before-subgroup")}));
  job.launch();
  job.expect_exit(0);
  expect_printed(job, "aborted in group [0,1]");
  expect_printed(job, "recovered, as rank 0 (member 1) died", 2);
  expect_printed(job, "group [0,1] counts 2", 2);
}

TEST(CommonFailure, APeerFinishesBeforeASubgroupsFirstCollective) {
  Scenario job({.workers = 3,
                .flags = {"--heartbeat-timeout", "1s"},
                .program = early_exit("finish-before-subgroup")});
  job.launch();
  job.expect_exit(0);
  expect_printed(job, "recovered, as rank 0 (member 1) did not arrive in time: it has finished", 2);
  expect_printed(job, "group [0,1] counts 2", 2);
}

TEST_P(CommonFailureOnEachTransport, AnotherThreadAbortsAWaitingCollective) {
  Scenario job(on_transport({.workers = 2, .program = early_exit("watchdog")}));
  job.launch();
  job.expect_exit(0);
  expect_printed(job, "aborted in group world", 2);
  expect_printed(job, "recovered, as rank 0 (member 1) aborted the step: the watchdog barked", 2);
  expect_printed(job, "group world counts 2", 2);
}

TEST_P(CommonFailureOnEachTransport, ASenderVanishesInMidMessageAndEachRequestEndsOnce) {
  Scenario job(on_transport(
      {.workers = 3, .inject = "kill@rank=2,op=send", .program = early_exit("lost-sender")}));
  job.launch();
  job.expect_exit(0);
  expect_printed(job, "5 of 5 requests were aborted");
  expect_printed(job, "none of them came back");
}

// The end of a job.

TEST_P(CommonFailureOnEachTransport, ARankExitsRightAfterItsLastSendAndThatIsNoFault) {
  Scenario job(on_transport(
      {.workers = 3, .flags = {"--op-timeout", "1s"}, .program = early_exit("last-send")}));
  job.launch();
  job.expect_exit(0);
  expect_printed(job, "the message is whole");
  expect_printed(job, "group [0,1] counts 2", 2);
  EXPECT_THAT(job.journals().faults(), testing::IsEmpty());
  EXPECT_THAT(job.journals().stragglers(), testing::IsEmpty());
}

TEST_P(CommonFailureOnEachTransport, ARankDiesWhileTheOthersShutDown) {
  Scenario job(on_transport({.workers = 3, .inject = "kill@rank=1,point=finish"}));
  job.expect_statuses(job.start_ranks(), {0, killed, 0});
  job.expect_reference_result();
}

TEST(CommonFailure, TheCoordinatorsProcessFinishesWhileAnotherRankWritesACheckpoint) {
  Scenario job(
      {.workers = 2,
       .inject = "slow@rank=1,step=12,point=checkpoint,for=300ms",
       .environment = {{"REGROUP_CHECKPOINT_DIR", "saved"}, {"REGROUP_CHECKPOINT_EVERY", "12"}}});
  const std::vector<Process*> ranks = job.start_ranks();
  ranks[0]->wait();
  EXPECT_EQ(read_file(job.folder() / "saved/latest_checkpointed_iteration.txt"), "12\n");
  job.expect_statuses(ranks, {0, 0});
}

TEST(CommonFailure, TheCoordinatorsProcessExitsWhileOtherRanksAreStillSaving) {
  Scenario job({.workers = 3,
                .environment = {{"REGROUP_OP_TIMEOUT", "100ms"}},
                .program = early_exit("late-save")});
  const std::vector<Process*> ranks = job.start_ranks();
  ranks[0]->wait();
  job.expect_statuses(ranks, {0, 0, 0});
  for (const char* file : {"saved-1", "saved-2"}) {
    EXPECT_TRUE(std::filesystem::exists(job.folder() / file)) << file;
  }
}

// Too many workers, and too few.

TEST(CommonFailure, FiveWorkersArriveForFourPlaces) {
  Scenario job({.inject = "slow@member=5,point=join,for=0s"});
  std::vector<Process*> workers{&job.start_rank(0)};
  // A worker with a rank that the job lacks is refused. A worker with no rank waits as a spare,
  // although it has come before the initial members.
  EXPECT_EQ(job.start_rank(4).wait(), 2);
  const std::string coordinator = "127.0.0.1:" + job.config.environment["MASTER_PORT"];
  workers.push_back(&job.start_worker({{"REGROUP_COORDINATOR", coordinator}}));
  job.await_injections();
  for (const int rank : {1, 2, 3}) workers.push_back(&job.start_rank(rank));
  job.expect_statuses(workers, {0, 0, 0, 0, 0});
  expect_printed(job, "the job has ended without this spare");
  EXPECT_EQ(job.worlds(), std::vector{4});
  job.expect_reference_result();
}

TEST(CommonFailure, AWorkerCrashesAtEveryStartUntilTheBudgetEndsIt) {
  const std::string crashes =
      "crash@member=2,point=section;crash@member=3,point=join;crash@member=4,point=join";
  for (const auto& [allowed, status] : {std::pair("recover", 1), {"elastic-training", 0}}) {
    Scenario job({.workers = 2,
                  .inject = crashes,
                  .restarts = 2,
                  .environment = {{"HIGH_AVAILABILITY", allowed}},
                  .program = worker(0)});
    job.launch();
    job.await_culprit({Cause::died, -1, 4});
    job.finish();
    job.expect_exit(status);
    EXPECT_EQ(job.restarts(), 2);
  }
}

// Other processes on the same machine.

TEST(CommonFailure, TwoProcessesClaimOneRank) {
  Scenario job({.workers = 3, .inject = "slow@rank=1,point=join,for=0s", .program = worker(0)});
  const auto expect_refusal = [&](int rank, const std::string& why) {
    Process& claimant = job.start_rank(rank);
    EXPECT_EQ(claimant.wait(), 1);
    EXPECT_THAT(claimant.output(), HasSubstr(why)) << why;
  };
  std::vector<Process*> ranks{&job.start_rank(0), &job.start_rank(1)};
  job.await_injections();
  expect_refusal(0, "another process has rank 0");
  expect_refusal(1, "another process has joined as rank 1");
  ranks.push_back(&job.start_rank(2));
  job.await_world(3);
  expect_refusal(2, "another process has joined as rank 2");
  EXPECT_EQ(job.commits().back().generation, 0);

  // A dead worker's rank is free again.
  ranks[2]->signal(SIGKILL);
  ranks.push_back(&job.start_rank(2));
  job.await_world(3, 1);
  job.expect_statuses(ranks, {0, 0, killed, 0});
  job.expect_reference_result();
}

TEST_P(CommonFailureOnEachTransport, TwoJobsShareAMachine) {
  Scenario healthy(on_transport({.workers = 2, .program = worker(0)}));
  Scenario faulty(on_transport({.workers = 2, .inject = "kill@rank=0,step=5", .restarts = 1}));
  healthy.launch();
  healthy.await_world(2);
  faulty.launch();
  faulty.expect_success();
  healthy.expect_success();
  EXPECT_EQ(healthy.commits().back().generation, 0);
}

TEST(CommonFailure, TwoJobsShareAPort) {
  Scenario first({.workers = 2, .program = worker(0)});
  const std::vector<Process*> ranks = first.start_ranks();
  first.await_world(2);
  Scenario second(first.config);
  second.expect_statuses(second.start_ranks(), {1, 1});
  expect_printed(second, "another job has this MASTER_PORT");
  expect_printed(second, "another job, that needs a port of its own");
  first.expect_statuses(ranks, {0, 0});
  EXPECT_EQ(first.commits().back().generation, 0);
}

// The machine.

/// Lowers a resource limit of rank 1 to `most`, and then grows the job, so that every rank needs
/// more of that resource. Rank 1 must end and name `cause`, and the job must go on.
void expect_exhaustion(Scenario& job, decltype(RLIMIT_NOFILE) resource, rlim_t most,
                       const std::string& cause) {
  job.config.workers = 3;
  job.config.flags = {"--max-world-size", "4"};
  job.config.program = worker(0);
  job.launch();
  job.await_world(3);
  const pid_t victim = job.signal_rank(1, 0);
  const rlimit limit{most, most};
  ASSERT_EQ(::prlimit(victim, resource, &limit, nullptr), 0);
  Process& newcomer = job.add_worker();
  job.await_output("process " + std::to_string(victim) + " exited with status 1");
  job.await_world(3, 1);
  job.expect_success();
  EXPECT_EQ(newcomer.wait(), 0);
  EXPECT_THAT(job.output(), HasSubstr(cause)) << cause;
}

TEST_P(CommonFailureOnEachTransport, DescriptorsRunOut) {
  Scenario job(on_transport({}));
  // LeakSanitizer spins with no descriptors.
  job.config.environment["LSAN_OPTIONS"] = "detect_leaks=0";
  expect_exhaustion(job, RLIMIT_NOFILE, 3, "limit of 3 (ulimit -n)");
}

TEST(CommonFailure, DescriptorsAreTooFewToStart) {
  Scenario job({.workers = 2, .program = under_limit("-n 20") + worker()});
  job.launch();
  job.expect_exit(1);
  expect_printed(job, "limit of 20 (ulimit -n)", 2);

  Scenario launcher({.workers = 20, .prefix = under_limit("-n 100")});
  launcher.launch();
  launcher.expect_exit(1);
  expect_printed(launcher, "to run 20 workers");
}

/// Shared memory counts against the limit on file sizes, which even an ordinary user can lower.
TEST(CommonFailure, SharedMemoryRunsOut) {
  Scenario job;
  expect_exhaustion(job, RLIMIT_FSIZE, 500'000, "bytes of shared memory");
}

/// Makes the launcher run as an ordinary user. If that user cannot reach the build, root gives up
/// its capabilities instead, which the kernel's checks treat in the same way.
void drop_privileges(Scenario& job) {
  if (::geteuid() != 0) return;
  for (const char* folder : {".", "steps"}) {
    std::filesystem::permissions(job.folder() / folder, std::filesystem::perms::all);
  }
  job.config.prefix = {"setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"};
  if (job.start(job.config.prefix + Words{"test", "-x", program("regroup")}).wait() == 0) return;
  job.config.prefix = {"setpriv", "--bounding-set=-all", "--inh-caps=-all"};
}

TEST_P(CommonFailureOnEachTransport, TheUserIsNotRoot) {
  Scenario job(on_transport({.workers = 3,
                             .inject = "kill@rank=1,step=5,point=collective",
                             .restarts = 1,
                             .flags = saving + Words{"--checkpoint-every", "4"},
                             .environment = {{"HIGH_AVAILABILITY", "recover"}}}));
  drop_privileges(job);
  job.launch();
  job.expect_success();
  EXPECT_THAT(job.journals().decisions(strategy::replace),
              testing::ElementsAre(testing::Field(&trace::Decided::world, 3)));
  EXPECT_EQ(job.journals().members(), (std::set{1, 2, 3, 4}));
  EXPECT_EQ(read_file(job.folder() / "saved/latest_checkpointed_iteration.txt"), "12\n");
}

TEST(CommonFailure, TheUserMayNotWriteCheckpoints) {
  Scenario job({.workers = 1, .restarts = 3, .flags = saving});
  drop_privileges(job);
  ::mkdir((job.folder() / "saved").c_str(), 0555);
  job.launch();
  job.expect_exit(2);
  expect_printed(job, "Permission denied");
}

TEST(CommonFailure, TheUserHasChangedInsideTheProcess) {
  Scenario job({.workers = 3,
                .inject = "kill@member=2,op=barrier",
                .program = raw({"undumpable", "barrier"})});
  drop_privileges(job);
  job.launch();
  job.expect_exit(0);
  expect_printed(job, "using UCX and not shared memory", 3);
  expect_printed(job, "buffers were left alone", 2);
}

TEST(CommonFailure, EveryPathHoldsSpaces) {
  Scenario job({.program = worker(0)});
  std::filesystem::create_symlink(program("chaos_worker"), job.folder() / "my trainer");
  std::ofstream(job.folder() / "job key") << "a key with spaces\n";
  job.config.program[0] = "./my trainer";
  const auto regroup = [&](const Words& words) -> Process& {
    return job.start(Words{program("regroup")} + words);
  };
  const Words run = Words{"run", "-n", "2", "--run-dir", "run 1", "--checkpoint-dir", "saved 1"} +
                    Words{"--job-key-file", "job key", "--"} + job.config.program;

  Process& first = regroup(run);
  job.await_world(2);
  job.signal_rank(1, SIGKILL);
  job.await_world(2, 1);
  EXPECT_EQ(regroup({"ctl", "stop", "run 1"}).wait(), 0);
  EXPECT_EQ(first.wait(), 75);
  Process& explain = regroup({"explain", "run 1"});
  EXPECT_EQ(explain.wait(), 0);
  EXPECT_THAT(explain.output(), HasSubstr("died"));
  EXPECT_EQ(regroup({"checkpoint", "verify", "saved 1"}).wait(), 0);

  job.expect_statuses({&regroup(run)}, {0});
  expect_printed(job, "loaded " + job.folder() / "saved 1");
  job.config.program[0] = program("chaos_worker");
  job.expect_reference_result();
}

}  // namespace
}  // namespace regroup::chaos
