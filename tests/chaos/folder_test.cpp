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

TEST(CheckpointFolder, ThatIsNotSharedIsRefusedBeforeTheFirstStep) {
  Scenario job(
      {.workers = 2,
       .flags = {"--checkpoint-dir", "/proc/self/cwd/saved"},
       .program =
           Words{"sh", "-c", R"(mkdir "node$RANK"; cd "node$RANK"; exec "$0" "$@")"} + worker()});
  job.launch();
  job.expect_exit(1);
  EXPECT_THAT(job.output(), HasSubstr("is not shared"));
  EXPECT_TRUE(std::filesystem::is_empty(job.folder() / "node0/steps"));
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
