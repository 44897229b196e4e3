// The checkpoint folder: what a job requires of it, how a job keeps others out, and what a job
// leaves in it.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>

#include "tests/chaos/scenario.hpp"

namespace regroup::chaos {
namespace {

using testing::HasSubstr;

Process& start_second_job(Scenario& job, const Words& flags = saving) {
  return job.start(Words{program("regroup"), "run", "-n", "2"} + flags + Words{"--"} + worker());
}

TEST(CheckpointFolder, GetsTheLastStepOfEveryJob) {
  for (const Words& extra_args : {Words{}, Words{"--run-length", "3"}}) {
    Scenario job(
        {.flags = saving + Words{"--checkpoint-every", "5"}, .program = worker(14, extra_args)});
    job.launch();
    job.expect_success();
    EXPECT_THAT(job.output(), HasSubstr("starts from nothing"));
    EXPECT_EQ(job.saved_step(), 14);
  }
}

TEST(CheckpointFolder, GetsTheLastStepThoughAWriterOfItDies) {
  Scenario job({.inject = "kill@rank=1,step=12,point=checkpoint", .flags = saving});
  job.launch();
  job.launcher().wait();  // The status is 1 if the writer was past its last call.
  job.expect_injections_fired();
  EXPECT_EQ(job.saved_step(), 12);
}

TEST(CheckpointFolder, KeepsASecondJobOut) {
  Scenario job({.workers = 2, .flags = saving, .program = worker(0)});
  job.launch();
  job.await_world(2);
  Process& second = start_second_job(job);
  EXPECT_EQ(second.wait(), 1);
  EXPECT_THAT(second.output(), HasSubstr("another job is using the checkpoint folder"));
  job.expect_success();
}

TEST(CheckpointFolder, IsFreeAgainOnceAKilledJobsClaimHasLapsed) {
  Scenario job({.workers = 2, .flags = saving, .program = worker(0)});
  job.launch();
  job.await_world(2);
  job.launcher().signal(SIGQUIT);
  job.launcher().wait();
  EXPECT_EQ(start_second_job(job).wait(), 0);
}

TEST(CheckpointFolder, ThatAnotherJobHasTakenDuringAPauseIsLeftToThatJob) {
  Scenario job({.workers = 1, .flags = saving, .program = worker(0)});
  job.launch();
  job.await_step(200);
  const pid_t paused = job.signal_rank(0, SIGSTOP);
  Scenario other(
      {.workers = 1, .flags = {"--checkpoint-dir", job.folder() / "saved"}, .program = worker(0)});
  other.launch();
  other.await_step(1);
  ::kill(paused, SIGCONT);
  job.expect_exit(75);
  EXPECT_THAT(job.output(), HasSubstr("another job has taken the checkpoint folder"));
  EXPECT_THAT(job.output(), HasSubstr("give --checkpoint-dir"));
  EXPECT_THAT(job.output(), HasSubstr("step " + std::to_string(job.last_step()) + " is saved"));
  other.finish();
  EXPECT_EQ(other.launcher().wait(), 0);
}

/// Each rank is a host of its own, on which the path of the checkpoint folder leads elsewhere.
Config on_own_disks(int steps, const Words& flags) {
  const char* script = R"(mkdir -p "node$RANK"; cd "node$RANK"; ln -sfn ../steps steps
      export REGROUP_HOST_ID=$RANK; "$0" "$@" && { cp result .. || true; })";
  return {.workers = 3,
          .flags = Words{"--checkpoint-dir", "/proc/self/cwd/saved"} + flags,
          .program = Words{"sh", "-c", script} + worker(steps, {"--pp", "3"})};
}

TEST(CheckpointFolder, OnEachHostHasEveryPartTwice) {
  Scenario job(on_own_disks(12, {"--checkpoint-every", "2", "--checkpoint-keep", "2"}));
  job.launch();
  job.expect_exit(0);
  EXPECT_THAT(job.output(), HasSubstr("is not shared"));
  for (const char* node : {"node0", "node1", "node2"}) {
    const auto is_checkpoint = [](const std::filesystem::path& path) {
      return path.filename().string().starts_with("step-");
    };
    const std::filesystem::directory_iterator saved(job.folder().path() / node / "saved");
    EXPECT_EQ(std::ranges::count_if(saved, is_checkpoint), 2) << node;
  }

  std::filesystem::remove_all(job.folder() / "node1");
  const std::size_t earlier = job.commits().size();
  job.config = on_own_disks(20, {});
  job.launch();
  job.expect_exit(0);
  EXPECT_EQ(job.commits().at(earlier).step, 13);
  job.config.program = worker(20, {"--pp", "3"});
  job.expect_reference_result();
}

TEST(CheckpointFolder, OnEachHostTakesAnEmergencyCheckpoint) {
  Scenario job(on_own_disks(0, {}));
  job.launch();
  job.await_step(5);
  ASSERT_EQ(job.ctl("stop"), 0);
  job.expect_exit(75);
  const std::int64_t step = job.last_step();
  const std::size_t earlier = job.commits().size();
  job.launch();
  job.await_step(step + 1);
  EXPECT_EQ(job.commits().at(earlier).step, step + 1);
}

TEST(CheckpointFolder, WithNoRenameSurvivesAWriterThatDiesHalfWay) {
  Scenario job({.workers = 2,
                .inject = "kill@rank=1,step=8,point=checkpoint",
                .flags = saving + Words{"--checkpoint-every", "4", "--checkpoint-memory", "0"},
                .program = worker(40, {"--pp", "2"}),
                .extra_args = {"--no-rename", "1", "--step-ms", "5"}});
  job.launch();
  job.expect_exit(1);
  EXPECT_EQ(job.saved_step(), 4);
  job.config.inject.clear();
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.pids_at(4).size(), 2U);
  EXPECT_EQ(job.saved_step(), 40);
}

TEST(CheckpointFolder, ThatIsOneCheckpointIsRefused) {
  Scenario job({.workers = 2, .flags = saving});
  job.launch();
  job.expect_success();
  Process& second = start_second_job(job, {"--checkpoint-dir", "saved/step-00000012.run-1.gen-0"});
  EXPECT_EQ(second.wait(), 2);
  EXPECT_THAT(second.output(), HasSubstr("is one checkpoint"));
}

TEST(CheckpointFolder, AnExportKeepsTheModeOfTheFileThatItReplaces) {
  Scenario job({.workers = 1, .flags = saving});
  job.launch();
  job.expect_success();
  using std::filesystem::perms;
  std::filesystem::permissions(job.folder() / "result", perms::owner_read | perms::owner_write);
  EXPECT_EQ(job.start({program("regroup"), "checkpoint", "export", "saved", "result"}).wait(), 0);
  EXPECT_EQ(std::filesystem::status(job.folder() / "result").permissions(),
            perms::owner_read | perms::owner_write);
}

}  // namespace
}  // namespace regroup::chaos
