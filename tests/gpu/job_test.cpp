// Jobs whose ranks share one card. Those that train must end on the bits of a run on the host.

#include <gmock/gmock.h>

#include "tests/chaos/scenario.hpp"
#include "tests/gpu/fixture.hpp"

namespace regroup::chaos {
namespace {

using testing::HasSubstr;

Words on_one_card(const Words& command) { return Words{program("on_one_card")} + command; }

/// Returns the output of a job that must succeed.
std::string run(int workers, const Words& command, const Words& flags = {}) {
  Scenario job({.workers = workers, .flags = flags, .program = on_one_card(command)});
  job.launch();
  job.expect_exit(0);
  return job.output();
}

Config training(int workers, const std::string& inject, const Words& options = {}) {
  return {.workers = workers,
          .inject = inject,
          .program = on_one_card(trainer(8, Words{"--microbatches", "4"} + options)),
          .extra_args = {"--device", "cuda"}};
}

void expect_success(Scenario& job, const std::vector<int>& worlds) {
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), worlds);
}

class GpuRanks : public test::NeedsDevice, public testing::WithParamInterface<int> {};

TEST_P(GpuRanks, GetEveryOperationRight) {
  const std::string output = run(GetParam(), {program("gpu_worker")});
  EXPECT_EQ(occurrences(output, "392 trials were right in generation 0"), GetParam());
}

TEST_P(GpuRanks, GetTheHostsBitsFromOrderedReductions) {
  const std::string output =
      run(GetParam(), {program("gpu_worker")}, {"--ordered-reductions", "on"});
  EXPECT_EQ(occurrences(output, "560 trials were right in generation 0"), GetParam());
}

INSTANTIATE_TEST_SUITE_P(Gpu, GpuRanks, testing::Range(1, 5));

using GpuJob = test::NeedsDevice;

TEST_F(GpuJob, PerfFindsNoWrongElement) {
  const std::string output =
      run(2, Words{program("regroup-perf"), "--device", "cuda", "--op", "all", "-d", "all"} +
                 Words{"-b", "4K", "-e", "4K", "-n", "1", "-w", "0"});
  EXPECT_THAT(output, HasSubstr("bfloat16"));
}

TEST_F(GpuJob, TheTimingsRun) {
  EXPECT_THAT(run(2, {program("gpu_timing"), "16K"}), HasSubstr("16384"));
  EXPECT_THAT(run(1, {program("gpu_timing"), "16K"}), HasSubstr("ReplicaOptimizer's step"));
}

TEST_F(GpuJob, AnIllegalAddressEndsItsProcessAndNoOther) {
  // The process that fails outlives the job, as it does when CUDA is slow to shut down. The job
  // must succeed even so.
  const Words lingering{
      "sh", "-c", R"("$@" && touch done && exit; until [ -e done ]; do sleep 0.01; done; exit 1)",
      "sh"};
  const std::string output = run(3, lingering + Words{program("gpu_worker"), "stray"});
  EXPECT_THAT(output, HasSubstr("(CUDA error 700)"));
  EXPECT_EQ(occurrences(output, "counted 30 microbatches on 2 ranks"), 2);
}

TEST_F(GpuJob, TrainsToTheHostsBitsOnOneRank) {
  Scenario job(training(1, ""));
  expect_success(job, {1});
}

TEST_F(GpuJob, TrainsToTheHostsBitsWithoutExactMode) {
  Scenario job(training(1, ""));
  std::erase(job.config.program, "--exact");
  expect_success(job, {1});
}

TEST_F(GpuJob, TrainsToTheHostsBitsThroughKills) {
  Scenario job(training(4, "kill@rank=1,step=3,point=collective;kill@rank=0,step=6,point=update"));
  expect_success(job, {4, 3, 2});
}

TEST_F(GpuJob, ReplacesARankWithASpare) {
  Scenario job(training(3, "kill@rank=2,step=4,point=publish", {"--bf16"}));
  job.config.flags = {"--spares", "1"};
  job.config.environment["HIGH_AVAILABILITY"] = "recover";
  expect_success(job, {3});
}

TEST_F(GpuJob, ShrinksAMeshAroundAFrozenRank) {
  Scenario job(training(4, "freeze@rank=3,step=4,point=collective", {"--tp", "2"}));
  job.config.environment["REGROUP_HEARTBEAT_TIMEOUT"] = "3s";
  expect_success(job, {4, 2});
}

TEST_F(GpuJob, RepairsFlippedBitsInPlace) {
  Scenario job(training(3,
                        "bitflip@rank=1,step=3,state=optimizer/master;"
                        "bitflip@rank=2,step=5,state=optimizer/exp_avg,point=update;"
                        "bitflip@rank=0,step=7,state=optimizer/parameters"));
  expect_success(job, {3});
  EXPECT_EQ(job.pids_at(8), job.pids_at(1));
  EXPECT_GE(occurrences(job.output(), "has damaged memory"), 3);
}

TEST_F(GpuJob, RollsBackToACheckpointOfDeviceState) {
  Scenario job(training(3, "kill@rank=2,step=6"));
  job.config.flags = {"--replicas", "1", "--checkpoint-dir", "saved", "--checkpoint-every", "2"};
  expect_success(job, {3, 2});
  EXPECT_THAT(job.output(), HasSubstr("rolled back"));
}

TEST_F(GpuJob, SavesOnTheDeviceAndResumesOnTheHost) {
  Scenario job(training(3, "kill@rank=2,step=5"));
  job.config.flags = {"--checkpoint-dir", "saved"};
  job.config.environment["HIGH_AVAILABILITY"] = "dump";
  job.launch();
  job.expect_exit(75);

  job.config.workers = 2;
  job.config.inject = "";
  job.config.extra_args = {};
  expect_success(job, {3, 2});
}

}  // namespace
}  // namespace regroup::chaos
