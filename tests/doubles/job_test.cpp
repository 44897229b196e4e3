// Whole jobs through the failures that only the doubles can inject. Each must end on the bits of
// a run on the host with no fault.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <sstream>

#include "tests/chaos/scenario.hpp"

namespace regroup::chaos {
namespace {

using testing::HasSubstr;
using testing::Not;

constexpr int steps = 10;

/// On three ranks, a step makes three launches. See FaultInjector in machine.hpp for `faults`.
Config on_doubles(const std::string& faults, const std::string& inject = "") {
  return {.workers = 3,
          .inject = inject,
          .environment = {{"REGROUP_CUDA_LIBRARY", DOUBLES},
                          {"REGROUP_NCCL_LIBRARY", DOUBLES},
                          {"REGROUP_NVML_LIBRARY", DOUBLES},
                          {"DOUBLES_ACTS", faults}},
          .program = trainer(steps, {"--microbatches", "3"}),
          .extra_args = {"--device", "cuda"}};
}

void expect_faults_fired(Scenario& job) {
  std::istringstream faults(job.config.environment.at("DOUBLES_ACTS"));
  for (std::string fault; faults >> fault;) {
    EXPECT_THAT(job.output(), HasSubstr("double: acts " + fault.substr(0, fault.find(':'))));
  }
  EXPECT_THAT(job.output(), Not(HasSubstr("MISUSE")));
}

void expect_success(Scenario& job, const std::vector<int>& worlds, const std::string& line) {
  job.launch();
  job.expect_success();
  expect_faults_fired(job);
  EXPECT_EQ(job.worlds(), worlds);
  EXPECT_THAT(job.output(), HasSubstr(line));
}

class EachLaunch : public testing::TestWithParam<int> {};

TEST_P(EachLaunch, GarbageWithSuccessIsNeverCommitted) {
  Scenario job(on_doubles("garbage:0:" + std::to_string(GetParam())));
  expect_success(job, {3}, "double: garbage, with success");
  EXPECT_EQ(job.pids_at(steps), job.pids_at(1));
}

// The broadcast and the gather at the job's start, and the three launches of one step.
INSTANTIATE_TEST_SUITE_P(Doubles, EachLaunch, testing::Values(1, 2, 9, 10, 11));

TEST(Doubles, AStickyErrorEndsItsProcessAndNoOther) {
  Scenario job(on_doubles("sticky:1:12:214"));
  expect_success(job, {3, 2}, "(CUDA error 214)");
}

TEST(Doubles, AMemberWhoseAbortHangsDonatesAndThenLeaves) {
  // One shard lies on ranks 1 and 2 alone, so the job needs what the stuck member holds.
  Scenario job(on_doubles("hang_abort:1:5", "kill@rank=2,step=4,point=collective"));
  job.config.environment["REGROUP_ABORT_TIMEOUT"] = "4s";
  expect_success(job, {3, 1}, "NCCL's abort has hung, so this member has left the job");
}

TEST(Doubles, MembersWhoseAbortsAllHangStillSave) {
  Scenario job(on_doubles("hang_abort:0:5 hang_abort:1:5", "kill@rank=2,step=4,point=collective"));
  job.config.environment["REGROUP_ABORT_TIMEOUT"] = "4s";
  job.config.flags = {"--checkpoint-dir", "saved"};
  job.launch();
  job.expect_exit(75);
  EXPECT_EQ(occurrences(job.output(), "double: the abort hangs"), 2);

  job.config.inject = "";
  expect_success(job, {3}, "acts");
}

TEST(Doubles, AnAbortThatOutlastsTwoHeartbeatTimeoutsCostsNoMember) {
  Scenario job(on_doubles("slow_abort:1:5:5000", "abort@rank=2,step=4"));
  job.config.environment["REGROUP_HEARTBEAT_TIMEOUT"] = "2s";
  expect_success(job, {3}, "acts slow_abort");
  EXPECT_EQ(job.pids_at(steps), job.pids_at(1));
}

TEST(Doubles, PeersLearnOfAnAbortBeforeItHasEnded) {
  Scenario job(on_doubles("slow_abort:0:9:4000 garbage:0:9"));
  job.launch();
  job.await_output("double: garbage, with success");
  job.await_output("NCCL: an error of the double");
  const std::string early = job.output();
  job.expect_success();
  EXPECT_THAT(early, Not(HasSubstr("double: the slow abort has ended")));
  EXPECT_THAT(job.output(), HasSubstr("double: the slow abort has ended"));
}

TEST(Doubles, AMemberWhoseLinksKeepFailingHandsItsStateOverAndLeaves) {
  Scenario job(on_doubles("bad_link:1:9"));
  job.config.flags = {"--replicas", "1"};
  expect_success(job, {3, 2}, "rank 1 leaves, because NCCL cannot reach its device");
}

TEST(Doubles, AMemberWhoseLinksFailFromTheStartLeaves) {
  Scenario job(on_doubles("bad_link:2:1"));
  expect_success(job, {2}, "rank 2 leaves, because NCCL cannot reach its device");
  EXPECT_EQ(job.commits().back().generation, 2);  // One test of the links has been enough.
}

TEST(Doubles, AMemberWhoseDeviceKeepsFailingLeaves) {
  Scenario job(on_doubles("xid:1:6:94 xid:1:14:94 xid:1:22:94"));
  expect_success(job, {3, 2}, "rank 1 leaves, because its device has failed 3 times");
}

TEST(Doubles, AReshardThatDoesNotFitSavesAndStops) {
  Scenario job(on_doubles("full:0:9 full:1:9", "kill@rank=2,step=4"));
  job.config.flags = saving;
  job.launch();
  job.expect_exit(75);
  EXPECT_THAT(job.output(), HasSubstr("its state for 2 ranks does not fit in memory"));
  EXPECT_EQ(job.saved_step(), 3);

  job.config.inject = "";
  expect_success(job, {3}, "acts full");
}

TEST(Doubles, ANewcomerWithAnotherNcclIsRefusedAndCostsNoOtherMember) {
  Scenario job(on_doubles("", "kill@rank=2,step=4"));
  job.config.restarts = 1;
  job.config.environment["HIGH_AVAILABILITY"] = "recover,elastic-training";
  const Words newer_if_restarted{
      "sh", "-c",
      R"([ "$TORCHELASTIC_RESTART_COUNT" = 0 ] || export DOUBLES_NCCL_VERSION=29901; exec "$@")",
      "sh"};
  job.config.program = newer_if_restarted + job.config.program;
  expect_success(job, {3, 2}, "the job refused this member: NCCL's version is 29901");
}

TEST(Doubles, ARemappedRowIsOnlyLogged) {
  Scenario job(on_doubles("xid:1:6:63"));
  expect_success(job, {3}, "Xid 63");
  EXPECT_EQ(job.commits().back().generation, 0);
}

TEST(Doubles, AContainedErrorOfAnotherProcessRedoesTheStep) {
  Scenario job(on_doubles("xid:1:6:94"));
  expect_success(job, {3}, "Xid 94");
  EXPECT_EQ(job.commits().back().generation, 1);
}

TEST(Doubles, AContainedErrorOfOurOwnEndsTheProcess) {
  Scenario job(on_doubles("sticky:1:12:226 xid:1:12:94"));
  expect_success(job, {3, 2}, "(CUDA error 226)");
}

TEST(Doubles, TheDriversAdviceToDrainMakesTheMemberLeave) {
  Scenario job(on_doubles("advice:1:12:4"));
  expect_success(job, {3, 2}, "leaving at the next step, because of the device");
}

TEST(Doubles, AnUncorrectableErrorThatNobodyConsumedRedoesTheStep) {
  Scenario job(on_doubles("event:1:6:2"));
  expect_success(job, {3}, "an uncorrectable ECC error");
  EXPECT_EQ(job.commits().back().generation, 1);
}

TEST(Doubles, AnUncontainedErrorKeepsTheDeviceOut) {
  Scenario job(on_doubles("xid:1:12:95"));
  job.config.restarts = 1;
  job.config.environment["HIGH_AVAILABILITY"] = "recover";
  job.launch();
  job.expect_exit(75);
  expect_faults_fired(job);
  EXPECT_THAT(job.output(), HasSubstr("the device has failed: Xid 95"));
  EXPECT_THAT(job.output(), HasSubstr("the job refused this member: device '0000:01:00.0'"));
}

TEST(Doubles, NvmlMayBeAbsent) {
  Scenario job(on_doubles(""));
  job.config.environment["REGROUP_NVML_LIBRARY"] = job.folder() / "absent.so";
  expect_success(job, {3}, "not watching the device's health");
}

TEST(Doubles, AHostJobLoadsNoCudaLibrary) {
  Scenario job({.workers = 2, .environment = {{"LD_DEBUG", "files"}}, .program = trainer(2)});
  job.launch();
  job.expect_exit(0);
  EXPECT_THAT(job.output(), HasSubstr("libc.so"));
  for (const char* library : {"libcuda", "libnccl", "libnvidia"}) {
    EXPECT_EQ(occurrences(job.output(), library), 0) << library;
  }
}

TEST(Doubles, WithNoDeviceTheTrainerReportsIt) {
  Scenario job({.workers = 1, .environment = {{"CUDA_VISIBLE_DEVICES", ""}}});
  Process& alone = job.start(trainer(2, {"--device", "cuda"}));
  EXPECT_EQ(alone.wait(), 2);
  EXPECT_THAT(alone.output(), HasSubstr("no CUDA device can be used"));
  // A replacement's status 2 would end the whole job.
  const Environment late{{"REGROUP_COORDINATOR", "127.0.0.1:1"}};
  Process& replacement = job.start(trainer(2, {"--device", "cuda"}), late);
  EXPECT_EQ(replacement.wait(), 1);
  EXPECT_THAT(replacement.output(), HasSubstr("no CUDA device can be used"));
}

}  // namespace
}  // namespace regroup::chaos
