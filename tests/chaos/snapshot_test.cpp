// Checkpoints in memory, and restarting all workers from them.

#include <gmock/gmock.h>

#include <csignal>

#include "tests/chaos/nodes.hpp"
#include "tests/support/ports.hpp"

namespace regroup::chaos {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

namespace fs = std::filesystem;

/// With dp = 1 no state has a copy.
Words pipeline(int stages, int steps = 12, const Words& options = {}) {
  return worker(steps, Words{"--pp", std::to_string(stages)} + options);
}

std::vector<fs::path> new_folders(const Scenario& job) {
  std::vector<fs::path> found;
  for (const fs::path& path : fs::directory_iterator(job.folder().path())) {
    if (path.filename().string().starts_with("regroup-checkpoints-")) found.push_back(path);
  }
  return found;
}

void await_snapshot_after(Scenario& job, std::int64_t step) {
  job.await_status("a snapshot",
                   [&](const trace::Status& now) { return now.checkpoint_step > step; });
}

class StateWithNoCopy : public testing::TestWithParam<std::pair<std::string, std::string>> {};

TEST_P(StateWithNoCopy, ComesBackFromMemory) {
  Scenario job({.workers = 2, .inject = GetParam().second, .restarts = 3, .program = pipeline(2)});
  job.launch();
  job.expect_success();
  EXPECT_THAT(job.journals().strategies(), Contains(strategy::roll_back));
  EXPECT_THAT(new_folders(job), IsEmpty());
}

INSTANTIATE_TEST_SUITE_P(
    Points, StateWithNoCopy,
    testing::Values(std::pair("in_compute", "kill@rank=1,step=7"),
                    std::pair("after_the_first_commit", "kill@rank=0,step=2"),
                    std::pair("in_a_snapshot", "kill@rank=1,step=1,point=snapshot"),
                    std::pair("in_the_last_section", "kill@rank=0,step=13,point=section"),
                    std::pair("in_the_restore", "kill@rank=1,step=7;kill@rank=0,point=load"),
                    std::pair("both_ranks", "kill@rank=0,step=7;kill@rank=1,step=7")),
    [](const auto& test) { return test.param.first; });

TEST(Snapshot, OutlivesAllWorkers) {
  Scenario job({.workers = 3, .restarts = 3, .program = worker(0)});
  job.launch();
  await_snapshot_after(job, 20);
  const std::vector<pid_t> all = job.launcher().session();
  for (const int number : {SIGSTOP, SIGKILL}) {
    for (const pid_t pid : all) {
      if (pid != job.launcher().pid()) ::kill(pid, number);
    }
  }
  job.await_world(3, 1);
  job.expect_success();
  EXPECT_EQ(job.pids_at(20).size(), 3U) << "it began again from nothing";
}

TEST(Snapshot, IsWrittenToDiskWhenTheJobCannotGoOn) {
  for (const Words& flags : {Words{}, saving}) {
    Scenario job({.workers = 2, .flags = flags, .program = pipeline(2, 0)});
    job.launch();
    await_snapshot_after(job, 20);
    job.signal_rank(1, SIGKILL);
    job.expect_exit(75);
    const std::int64_t step = job.saved_step();
    EXPECT_GT(step, 20);

    const std::size_t earlier = job.commits().size();
    if (flags.empty()) job.config.flags = {"--checkpoint-dir", new_folders(job).at(0)};
    job.launch();
    job.await_step(job.last_step() + 1);
    job.expect_success();
    EXPECT_EQ(job.commits().at(earlier).step, step + 1);
  }
}

TEST(Snapshot, IsHeldByPeersWhenThereIsNoLauncher) {
  Scenario job({.workers = 2,
                .inject = "kill@rank=1,step=7",
                .environment = with_run_folder,
                .program = pipeline(2)});
  const std::vector<Process*> ranks = job.start_ranks();
  EXPECT_EQ(ranks[1]->wait(), killed);
  job.expect_statuses({ranks[0], &job.start_rank(1)}, {0, 0});
  job.expect_reference_result();
}

TEST(Snapshot, IsWrittenToDiskByPeersWhenThereIsNoLauncher) {
  Scenario job({.workers = 2,
                .inject = "kill@rank=1,step=22",
                .environment = {{"REGROUP_RUN_DIR", "run"}, {"REGROUP_JOIN_TIMEOUT", "3s"}},
                .program = pipeline(2, 40, {"--step-ms", "10"})});
  job.expect_statuses(job.start_ranks(), {75, killed});
  EXPECT_GT(job.saved_step(), 0);
}

TEST(Snapshot, SurvivesTheLossOfAHostWithItsLauncher) {
  // Each part has several windows, and the pipeline's stages lie on different hosts.
  Nodes job("3",
            {.workers = 1, .restarts = 3, .program = pipeline(3, 0, {"--elements", "700000"})});
  job.config.flags = {"--master-port", reserve_master_port()};
  const auto on_host = [](int host) {
    return Words{"env", "REGROUP_HOST_ID=" + std::to_string(host)};
  };
  for (int node = 0; node < 3; ++node) job.launch_node(node, on_host(node));
  await_snapshot_after(job, 0);
  job.crash(2);
  job.launch_node(2, on_host(3));
  job.await_world(3, 1);
  job.expect_success_on({0, 1, 2});
  EXPECT_THAT(job.output(), HasSubstr("from memory"));
}

TEST(Snapshot, ThatARollBackHasRevokedIsNeverLoaded) {
  Scenario job({.workers = 2,
                .inject = "kill@rank=0,step=5,generation=1",
                .restarts = 1,
                .flags = saving + Words{"--checkpoint-every", "4"},
                .program = pipeline(2, 20),
                .extra_args = {"--precision-at", "11", "--back-to", "4", "--step-ms", "150"}});
  job.launch();
  job.expect_success();
  for (const std::int64_t step : job.journals().recoveries()) EXPECT_EQ(step, 4);
}

TEST(Snapshot, IsNotTakenWithTooLittleMemory) {
  // The worker's state is 12 MB, and a false /proc/meminfo stands in for a full host.
  Scenario job({.workers = 1, .program = worker(3, {"--elements", "1000000"})});
  job.config.prefix = {
      "unshare",
      "--mount",
      "--map-root-user",
      "sh",
      "-c",
      R"(echo "MemAvailable: 1000 kB" >free; mount --bind free /proc/meminfo && exec "$0" "$@")"};
  if (job.start(job.config.prefix + Words{"true"}).wait() != 0) {
    GTEST_SKIP() << "this user cannot make a mount namespace";
  }
  job.launch();
  job.expect_success();
  EXPECT_EQ(occurrences(job.output(), "no checkpoints are taken in memory"), 1);
}

TEST(Snapshot, CanBeTurnedOff) {
  Scenario job({.workers = 2,
                .inject = "kill@rank=1,step=7",
                .restarts = 1,
                .flags = no_snapshots,
                .program = pipeline(2)});
  job.launch();
  job.expect_exit(1);
  EXPECT_THAT(job.journals().strategies(), Not(Contains(strategy::roll_back)));
}

TEST(FullRestart, StartsNewProcessesOnThePresentStep) {
  Scenario job({.workers = 3, .flags = {"--spares", "1"}, .program = worker(0)});
  job.launch();
  for (int round = 0; round < 2; ++round) {
    job.await_step(job.last_step() + 15);
    const std::set<pid_t> before = job.pids_at(job.last_step() - 1);
    ASSERT_EQ(job.ctl("restart"), 0);
    await("new workers", [&] { return !before.contains(job.commits().back().pid); });
  }
  job.expect_success();
  EXPECT_EQ(std::ssize(job.commits()), 3 * job.last_step()) << "a step was redone";
  EXPECT_THAT(job.worlds(), ElementsAre(3));
  EXPECT_EQ(job.restarts(), 0);
}

TEST(FullRestart, SpansNodes) {
  Nodes job(
      "2", {.workers = 2, .flags = {"--master-port", reserve_master_port()}, .program = worker(0)});
  for (int node = 0; node < 2; ++node) {
    job.launch_node(node, {"env", "REGROUP_HOST_ID=" + std::to_string(node)});
  }
  job.await_step(15);
  const std::set<pid_t> before = job.pids_at(10);
  ASSERT_EQ(job.ctl("restart"), 0);
  await("new workers", [&] { return !before.contains(job.commits().back().pid); });
  job.expect_success_on({0, 1});
  EXPECT_EQ(std::ssize(job.commits()), 4 * job.last_step()) << "a step was redone";
}

TEST(FullRestart, IntoCodeThatFailsLeavesThePresentStepOnDisk) {
  Scenario job({.workers = 2,
                .program = Words{"sh", "-c", R"(test ! -e broken && exec "$0" "$@")"} + worker(0)});
  job.launch();
  job.await_step(15);
  ASSERT_EQ(job.start({"touch", "broken"}).wait(), 0);
  ASSERT_EQ(job.ctl("restart"), 0);
  job.expect_exit(75);
  EXPECT_EQ(job.saved_step(), job.last_step());
}

TEST(FullRestart, IsRefusedWithNothingToResumeFrom) {
  Scenario job({.workers = 2, .flags = no_snapshots, .program = worker(0)});
  job.launch();
  job.await_step(1);
  EXPECT_EQ(job.ctl("restart"), 1);
  job.expect_success();
}

TEST(ResumeStep, GoesBackOnceAndThenResumesAsUsual) {
  Scenario job({.workers = 2, .flags = saving + Words{"--checkpoint-every", "4"}});
  job.launch();
  job.expect_success();
  job.config.flags = job.config.flags + Words{"--resume-step", "8"};
  for (const auto& [steps, first] : {std::pair(14, 9), std::pair(16, 15)}) {
    const std::size_t earlier = job.commits().size();
    job.config.program = worker(steps);
    job.launch();
    job.expect_success();
    EXPECT_EQ(job.commits().at(earlier).step, first);
  }
  job.config.flags.back() = "5";
  job.launch();
  EXPECT_EQ(job.launcher().wait(), 1);
  EXPECT_THAT(job.output(), HasSubstr("has no checkpoint of that step"));
}

}  // namespace
}  // namespace regroup::chaos
