// Emergency checkpoints, resuming, rolling back, and the strategies that allow each.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <csignal>
#include <fstream>

#include "tests/chaos/scenario.hpp"

namespace regroup::chaos {
namespace {

using testing::HasSubstr;

namespace fs = std::filesystem;

// Of four ranks on one host, 0 and 2 hold the same shards, and so do 1 and 3.

const Environment dump_only{{"HIGH_AVAILABILITY", "dump"}};
const Words periodic = saving + Words{"--checkpoint-every", "4"};

std::string tracker(const Scenario& job) {
  return read_file(job.folder() / "saved/latest_checkpointed_iteration.txt");
}

std::vector<fs::path> shards_of(const Scenario& job, const std::string& folder_prefix) {
  std::vector<fs::path> shards;
  for (const auto& entry : fs::recursive_directory_iterator(job.folder() / "saved")) {
    const fs::path& path = entry.path();
    if (path.extension() == ".safetensors" &&
        path.parent_path().filename().string().starts_with(folder_prefix)) {
      shards.push_back(path);
    }
  }
  return shards;
}

/// Launches the job again with no fault, and expects it to go on after `step` to the right end.
void expect_resume_after(Scenario& job, std::int64_t step, int workers) {
  const std::size_t earlier = job.commits().size();
  job.config.workers = workers;
  job.config.inject.clear();
  job.config.extra_args.clear();
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.commits().at(earlier).step, step + 1);
}

// Emergency checkpoints.

/// Returns the saved step, which must be the last that a survivor has committed. The first victim
/// may have passed one more vote on its own.
std::int64_t saved_step(const Scenario& job) {
  const std::int64_t step = std::stoll(tracker(job));
  EXPECT_GE(job.pids_at(step).size(), 2U);
  EXPECT_LE(job.pids_at(step + 1).size(), 1U);
  return step;
}

class EmergencyCheckpointAfterADeath
    : public testing::TestWithParam<std::pair<std::string, std::string>> {};

TEST_P(EmergencyCheckpointAfterADeath, SavesTheLastCommittedStep) {
  Scenario job({.inject = GetParam().second, .flags = saving, .environment = dump_only});
  job.launch();
  job.expect_exit(75);
  expect_resume_after(job, saved_step(job), 3);
}

INSTANTIATE_TEST_SUITE_P(
    Points, EmergencyCheckpointAfterADeath,
    testing::Values(std::pair("in_compute", "kill@rank=0,step=6"),
                    std::pair("in_the_vote", "kill@rank=1,step=6,point=voted"),
                    std::pair("in_publish", "kill@rank=3,step=6,point=publish"),
                    std::pair("and_one_on_reporting",
                              "kill@rank=0,step=6;kill@rank=1,point=report"),
                    std::pair("and_rank0_writing", "kill@rank=3,step=6;kill@rank=0,point=gasp"),
                    std::pair("and_rank2_writing", "kill@rank=1,step=6;kill@rank=2,point=gasp")),
    [](const auto& test) { return test.param.first; });

TEST(EmergencyCheckpoint, ThatLosesTheLastCopyIsNotCalledACheckpoint) {
  Scenario job({.inject = "kill@rank=1,step=6;kill@rank=3,point=gasp",
                .flags = saving + no_snapshots,
                .environment = dump_only});
  job.launch();
  job.expect_exit(1);
  EXPECT_EQ(tracker(job), "");
}

TEST(EmergencyCheckpoint, NeedsNoCoordinator) {
  Scenario job({.flags = saving,
                .environment = {{"REGROUP_HEARTBEAT_TIMEOUT", "1s"}},
                .program = worker(0)});
  job.launch();
  job.await_world(4);
  job.launcher().signal(SIGSTOP);
  job.await_step(job.last_step() + 5);
  job.signal_rank(2, SIGKILL);
  await("the workers to exit", [&] { return job.launcher().session().size() == 1; });
  const std::int64_t step = saved_step(job);
  job.launcher().signal(SIGCONT);
  job.expect_exit(75);
  job.config.environment.clear();
  expect_resume_after(job, step, 2);
}

TEST(EmergencyCheckpoint, InTheClosingSectionLeavesOnlyThatSectionToRedo) {
  Scenario job(
      {.inject = "kill@rank=1,step=13,point=section", .flags = saving, .environment = dump_only});
  job.launch();
  job.expect_exit(75);
  job.config.inject.clear();
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.pids_at(12).size(), 4U);
}

TEST(EmergencyCheckpoint, OfAMeshResumesWithMoreCopies) {
  Scenario job({.inject = "kill@rank=1,step=6",
                .flags = saving,
                .environment = dump_only,
                .program = worker(12, {"--pp", "2"})});
  job.launch();
  job.expect_exit(75);
  expect_resume_after(job, saved_step(job), 6);
}

TEST(Trainer, ResumesFromAnEmergencyCheckpointAtAnotherSize) {
  Scenario job({.inject = "kill@rank=0,step=4",
                .flags = saving,
                .environment = dump_only,
                .program = trainer(6)});
  job.launch();
  job.expect_exit(75);
  expect_resume_after(job, 3, 3);
}

// Periodic checkpoints.

/// Leaves checkpoints of steps 4, 8 and 12, and a job that has 14 to do.
void train_with_checkpoints(Scenario& job) {
  job.config.flags = periodic;
  job.launch();
  job.expect_success();
  ASSERT_EQ(tracker(job), "12\n");
  job.config.program = worker(14);
  fs::remove(job.folder() / "result");
}

class Resume : public testing::TestWithParam<int> {};

TEST_P(Resume, AJobWithTwoOptimizersAtAnySize) {
  Scenario job;
  train_with_checkpoints(job);
  expect_resume_after(job, 12, GetParam());
}

INSTANTIATE_TEST_SUITE_P(Ranks, Resume, testing::Values(1, 4, 7));

TEST(Checkpoint, ADeathWhileResumingCostsNothing) {
  Scenario job;
  train_with_checkpoints(job);
  job.config.inject = "kill@member=1,point=load;kill@member=2,step=13,point=vote";
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.pids_at(1).size(), 4U);
}

TEST(Checkpoint, TornAndAlteredCheckpointsAreNamedAndSkipped) {
  Scenario job;
  train_with_checkpoints(job);
  const fs::path torn = shards_of(job, "step-00000012").at(0);
  fs::resize_file(torn, fs::file_size(torn) / 2);
  std::fstream altered(shards_of(job, "step-00000008").at(0));
  altered.seekp(-200, std::ios::end) << "not what was written" << std::flush;

  expect_resume_after(job, 4, 3);
  EXPECT_EQ(occurrences(job.output(), "passing over"), 2);
}

TEST(Checkpoint, TheJobRefusesToStartIfEveryCheckpointIsDamaged) {
  Scenario job;
  train_with_checkpoints(job);
  for (const fs::path& shard : shards_of(job, "step-")) fs::resize_file(shard, 100);
  const std::size_t earlier = job.commits().size();
  job.config.restarts = 3;
  job.launch();
  job.expect_exit(1);
  EXPECT_EQ(job.commits().size(), earlier);
  EXPECT_THAT(job.output(), HasSubstr("is whole"));
}

TEST(Checkpoint, OfAnotherModelIsRefused) {
  Scenario job;
  train_with_checkpoints(job);
  job.config.extra_args = {"--elements", "5000"};
  job.launch();
  job.expect_exit(1);
  EXPECT_THAT(job.output(), HasSubstr("is of another model"));
}

TEST(Checkpoint, OnlyTheNewestFewAreKept) {
  Scenario job(
      {.workers = 2, .flags = saving + Words{"--checkpoint-every", "2", "--checkpoint-keep", "2"}});
  job.launch();
  job.expect_success();
  EXPECT_EQ(shards_of(job, "step-").size(), 4U);
  EXPECT_EQ(tracker(job), "12\n");
}

TEST(Checkpoint, AWriterThatDiesLeavesOnlyCompleteCheckpointsFinalized) {
  Scenario job(
      {.inject = "kill@rank=1,step=8,point=checkpoint", .flags = periodic, .program = worker(14)});
  job.launch();
  job.expect_success();
  EXPECT_EQ(tracker(job), "14\n");
  job.config.program = worker(16);
  expect_resume_after(job, 14, 2);
}

TEST(Checkpoint, AFullDiskLeavesTrainingRunningAndOlderCheckpointsIntact) {
  Scenario job;
  train_with_checkpoints(job);
  job.config.program = worker(22);
  job.config.extra_args = {"--disk-full", "1"};
  job.launch();
  job.expect_success();
  EXPECT_GE(occurrences(job.output(), "No space left on device"), 2);
  EXPECT_EQ(tracker(job), "12\n");
  expect_resume_after(job, 12, 4);
}

TEST(Checkpoint, AnEmergencyCheckpointOntoAFullDiskIsAFailure) {
  Scenario job({.inject = "kill@rank=1,step=6",
                .flags = saving,
                .environment = dump_only,
                .extra_args = {"--disk-full", "1"}});
  job.launch();
  job.expect_exit(1);
  EXPECT_THAT(job.output(), HasSubstr("no whole checkpoint"));
}

TEST(Checkpoint, AnEmergencyCheckpointThatTheFolderRefusesGoesToANewOne) {
  // With one copy of each shard, the ranks that could write must move too.
  for (const char* first_refused : {"0", "3"}) {
    Scenario job({.inject = "leave@rank=1,step=6",
                  .flags = saving + Words{"--replicas", "1"},
                  .environment = dump_only,
                  .extra_args = {"--full-from", first_refused}});
    job.launch();
    job.expect_exit(75);
    const std::string output = job.output();
    const std::size_t name = output.rfind("regroup-checkpoints-");
    ASSERT_NE(name, std::string::npos);
    EXPECT_THAT(output, testing::Not(HasSubstr("run again to resume")));
    job.config.flags = {"--checkpoint-dir", output.substr(name, output.find('\'', name) - name)};
    expect_resume_after(job, job.last_step(), 4);
  }
}

Config stopping_with_a_full_folder() {
  return {.inject = "leave@rank=1,step=6",
          .flags = saving,
          .environment = dump_only,
          .extra_args = {"--full-from", "0"}};
}

TEST(Checkpoint, TheSameCommandFetchesWhatTheFolderHasRefused) {
  Scenario job(stopping_with_a_full_folder());
  job.launch();
  job.expect_exit(75);
  const std::int64_t saved = job.last_step();

  job.config.inject.clear();
  job.config.extra_args = {"--still-full", "1"};
  job.launch();
  EXPECT_NE(job.launcher().wait(), 0);
  EXPECT_THAT(job.output(), HasSubstr("the checkpoint folder cannot take a copy"));

  expect_resume_after(job, saved, 4);
  EXPECT_TRUE(job.journals().long_phases().contains("fetching a checkpoint"));
}

TEST(Checkpoint, AFolderThatWasRemovedDoesNotFetchWhatItHadRefused) {
  Scenario job(stopping_with_a_full_folder());
  job.launch();
  job.expect_exit(75);
  fs::remove_all(job.folder() / "saved");
  expect_resume_after(job, 0, 4);
}

TEST(Checkpoint, APartThatNeverComesLeavesThePeersTimeToEndByThemselves) {
  Scenario job(
      {.workers = 2,
       .inject = "hang@rank=1,step=6,point=commit",
       .flags = periodic + Words{"--replicas", "1", "--grace-period", "8s"},
       .environment = {{"REGROUP_HEARTBEAT_TIMEOUT", "1s"}, {"REGROUP_OP_TIMEOUT", "1s"}}});
  job.launch();
  job.expect_exit(75);
  EXPECT_THAT(job.output(), HasSubstr("stuck in an update"));
  EXPECT_THAT(job.output(), testing::ContainsRegex("\\[0\\] [^\n]*run again to resume"));
}

TEST(Checkpoint, AFolderThatHasTurnedReadOnlyKeepsNoReplacementOut) {
  Scenario job({.inject = "kill@rank=1,step=6",
                .restarts = 1,
                .flags = saving,
                .environment = {{"HIGH_AVAILABILITY", "retry,recover"}},
                .extra_args = {"--read-only", "1"}});
  job.launch();
  job.expect_success();
}

// Rolling back.

int commits_of(const Scenario& job, std::int64_t step) {
  return static_cast<int>(std::ranges::count(job.commits(), step, &Commit::step));
}

TEST(RollBack, InProcessWhenNoCopyIsLeft) {
  Scenario job({.inject = "kill@member=2,step=11;kill@member=4,point=report", .flags = periodic});
  job.launch();
  job.expect_success();
  EXPECT_EQ(commits_of(job, 10), 4 + 2);
  EXPECT_EQ(job.pids_at(10).size(), 4U);
}

TEST(RollBack, WithOneReplicaAndAReplacement) {
  Scenario job({.inject = "kill@rank=0,step=11",
                .restarts = 1,
                .flags = periodic + Words{"--replicas", "1"},
                .environment = {{"HIGH_AVAILABILITY", "recover"}}});
  job.launch();
  job.expect_success();
  EXPECT_EQ(commits_of(job, 10), 4 + 4);
}

TEST(RollBack, WithAReplacementStaysInItsCallOfRun) {
  // The survivors are in run(30), which began with a checkpoint of its own. The replacement runs
  // the same program, so it must first pass through run(20).
  Scenario job({.inject = "kill@rank=1,step=29",
                .restarts = 1,
                .flags = saving + Words{"--checkpoint-every", "9", "--replicas", "1"},
                .environment = {{"HIGH_AVAILABILITY", "recover"}},
                .program = worker(0)});
  job.launch();
  job.await_step(31);
  job.expect_success();
  EXPECT_EQ(commits_of(job, 20), 4);
  EXPECT_GE(commits_of(job, 28), 1 + 4);
}

TEST(RollBack, FromTheClosingSectionStartsAllWorkersAgain) {
  Scenario job({.inject = "kill@rank=1,step=15,point=section",
                .flags = periodic + no_snapshots + Words{"--replicas", "1"},
                // The second run() fails before its final checkpoint.
                .program = worker(14, {"--run-length", "7"})});
  job.launch();
  job.expect_exit(0);
  job.expect_injections_fired();
  job.expect_reference_result();
  EXPECT_THAT(job.output(), HasSubstr("all workers start again, as 3 ranks"));
}

TEST(RollBack, WhenEveryRankHasDied) {
  Scenario job({.workers = 1, .inject = "kill@step=11", .restarts = 1, .flags = periodic});
  job.launch();
  job.expect_success();
  EXPECT_EQ(commits_of(job, 10), 2);
}

TEST(RollBack, DamageInTheStepAfterItIsNotBlamedOnTheProgram) {
  Scenario job({.workers = 1,
                .inject = "kill@step=11;bitflip@generation=1,point=compute,state=runs",
                .restarts = 1,
                .flags = periodic});
  job.launch();
  job.expect_success();
}

TEST(RollBack, WithNothingToGoBackToEndsTheJob) {
  Scenario job({.inject = "kill@rank=1,step=3",
                .flags = periodic + no_snapshots + Words{"--replicas", "1"}});
  job.launch();
  job.expect_exit(1);
  EXPECT_THAT(job.output(), HasSubstr("no whole checkpoint to go back to"));
}

TEST(RollBack, AfterAPrecisionErrorRevokesLaterCheckpoints) {
  Scenario job({.flags = periodic, .extra_args = {"--precision-at", "11", "--back-to", "7"}});
  job.launch();
  job.expect_success();
  EXPECT_EQ(commits_of(job, 4), 4);
  EXPECT_EQ(commits_of(job, 5), 4 + 4);
}

TEST(RollBack, AfterALostCopyNeedsNoWritableFolder) {
  Scenario job({.inject = "bitflip@rank=1,step=11",
                .flags = periodic + Words{"--replicas", "1"},
                .extra_args = {"--no-revoke", "1"}});
  job.launch();
  job.expect_success();
  EXPECT_THAT(job.output(), HasSubstr("are not revoked"));
}

TEST(RollBack, AfterAPrecisionErrorStopsIfItCannotRevoke) {
  Scenario job({.flags = periodic,
                .extra_args = {"--precision-at", "11", "--back-to", "7", "--no-revoke", "1"}});
  job.launch();
  job.expect_exit(1);
  EXPECT_THAT(job.output(), HasSubstr("resume with --resume-step 4"));
  job.config.flags = periodic + Words{"--resume-step", "4"};
  expect_resume_after(job, 4, 4);
}

TEST(RollBack, ARevokedCheckpointIsNeverResumedFrom) {
  Scenario job(
      {.inject = "kill@member=1,generation=1,step=6;kill@member=3,point=report,generation=1",
       .flags = periodic + no_snapshots,
       .environment = {{"HIGH_AVAILABILITY", "retry"}},
       .extra_args = {"--precision-at", "11", "--back-to", "7"}});
  job.launch();
  EXPECT_NE(job.launcher().wait(), 0);
  job.expect_injections_fired();
  expect_resume_after(job, 4, 4);
}

TEST(RollBack, APrecisionErrorThatReturnsEndsTheJobWithItsCause) {
  Scenario job({.flags = periodic,
                .extra_args = {"--precision-at", "7", "--back-to", "5", "--times", "100"}});
  job.launch();
  EXPECT_NE(job.launcher().wait(), 0);
  EXPECT_THAT(job.output(), HasSubstr("step 7 has failed 4 times"));
  EXPECT_THAT(job.output(), HasSubstr("the loss has spiked"));
}

TEST(RollBack, APrecisionErrorThatReturnsAfterEachRestartEndsTheJobToo) {
  Scenario job({.flags = periodic + no_snapshots + Words{"--checkpoint-keep", "9"},
                .program = worker(14, {"--run-length", "7"}),
                .extra_args = {"--precision-at", "10", "--back-to", "5"}});
  job.launch();
  EXPECT_NE(job.launcher().wait(), 0);
  EXPECT_THAT(job.output(), HasSubstr("all workers start again"));
  EXPECT_THAT(job.output(), HasSubstr("step 10 has failed 4 times"));
}

TEST(Retry, AnAbortThatReturnsEndsTheJobWithItsCause) {
  Scenario job({.extra_args = {"--abort-at", "5", "--times", "100"}});
  job.launch();
  job.expect_exit(75);
  EXPECT_THAT(job.output(), HasSubstr("step 5 has failed 4 times"));
  EXPECT_THAT(job.output(), HasSubstr("a bad batch"));
}

// HIGH_AVAILABILITY.

struct Setting {
  std::string name;
  std::string value;
  std::string fault;
  int status;
  int final_world;  ///< The job's last size, if the job goes on.
};

class HighAvailability : public testing::TestWithParam<Setting> {};

TEST_P(HighAvailability, AllowsItsOwnStrategyAndAnEmergencyCheckpoint) {
  const Setting& setting = GetParam();
  Scenario job({.inject = setting.fault + "@rank=1,step=5",
                .restarts = setting.final_world == 3 ? 0 : 3,
                .flags = saving,
                .environment = {{"HIGH_AVAILABILITY", setting.value}}});
  job.launch();
  if (setting.status == 0) {
    job.expect_success();
    EXPECT_EQ(job.commits().back().world, setting.final_world);
  } else {
    job.expect_exit(setting.status);
    EXPECT_EQ(tracker(job), "4\n");
    EXPECT_EQ(job.restarts(), 0);
  }
}

INSTANTIATE_TEST_SUITE_P(Values, HighAvailability,
                         testing::Values(Setting{"dump_abort", "dump", "abort", 75, 0},
                                         Setting{"dump_kill", "DUMP", "kill", 75, 0},
                                         Setting{"retry_abort", " retry, ", "abort", 0, 4},
                                         Setting{"retry_kill", "retry", "kill", 75, 0},
                                         Setting{"recover_abort", "recover", "abort", 75, 0},
                                         Setting{"recover_kill", "dump , Recover", "kill", 0, 4},
                                         Setting{"elastic_kill", "Elastic-Training", "kill", 0, 3}),
                         [](const auto& test) { return test.param.name; });

}  // namespace
}  // namespace regroup::chaos
