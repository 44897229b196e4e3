// Members that come and go: spares, restarts, growth, refusals and leaving.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <csignal>
#include <fstream>

#include "tests/chaos/scenario.hpp"

namespace regroup::chaos {
namespace {

using testing::HasSubstr;

const Environment replace_only{{"HIGH_AVAILABILITY", "recover"}};

/// What chaos_worker prints when it has run its start-up section, and has not skipped it.
constexpr const char* ran_start_up = "ran start-up";

/// The members that first held the per-rank state which the ranks held at that step.
std::multiset<int> first_holders_at(const Scenario& job, std::int64_t step) {
  std::multiset<int> holders;
  for (const Commit& commit : job.commits()) {
    if (commit.step == step) holders.insert(commit.first_holder);
  }
  return holders;
}

// Replacing.

class Spare : public testing::TestWithParam<std::string> {};

TEST_P(Spare, TakesTheRankAndItsOwnStateAtOnce) {
  Scenario job({.flags = {"--spares", "1"},
                .environment = {{"REGROUP_TRANSPORT", GetParam()}},
                .program = worker(0)});
  job.launch();
  job.await_member(5);
  job.await_world(4);
  job.signal_rank(0, SIGKILL);
  job.await_world(4, 1);
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{4}));
  EXPECT_EQ(first_holders_at(job, job.last_step()), (std::multiset{1, 2, 3, 4}));
  EXPECT_EQ(occurrences(job.output(), ran_start_up), 4);
}

INSTANTIATE_TEST_SUITE_P(BothTransports, Spare, testing::Values("auto", "ucx"),
                         [](const auto& test) { return test.param; });

TEST(Replace, ASpareThatIsNeverNeededExitsWithZero) {
  Scenario job({.workers = 2, .program = worker(0)});
  job.launch();
  Process& spare = job.add_worker();
  job.await_member(3);
  job.expect_success();
  EXPECT_EQ(spare.wait(), 0);
  EXPECT_EQ(job.commits().back().generation, 0);
}

TEST(Replace, TheDeathOfASpareInterruptsNobody) {
  Scenario job(
      {.inject = "kill@member=5,point=join", .flags = {"--spares", "1"}, .program = worker(0)});
  job.launch();
  job.await_culprit({Cause::died, -1, 5});
  job.expect_success();
  EXPECT_EQ(job.commits().back().generation, 0);
}

class Reboot : public testing::TestWithParam<std::pair<std::string, std::string>> {};

/// The replacement checks its data cursor in its first step. The learning rate differs in every
/// step, so a stale rate would change the bits of its shard.
TEST_P(Reboot, AHealedWorkerHasTheJobsBatchAndLearningRate) {
  Scenario job({.inject = GetParam().second, .restarts = 3, .environment = replace_only});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{4}));
  // A victim that dies right after the start-up may be the only rank that has passed its vote. The
  // survivors then discard it by the commit rule, and repeat it with the replacement.
  const bool may_be_repeated = GetParam().first == "before_the_first_step";
  EXPECT_LE(occurrences(job.output(), ran_start_up), may_be_repeated ? 5 : 4);
}

INSTANTIATE_TEST_SUITE_P(
    AfterADeath, Reboot,
    testing::Values(
        std::pair("on_joining", "kill@rank=0,point=join"),
        std::pair("in_start_up", "kill@rank=0,point=section"),
        std::pair("before_the_first_step", "kill@rank=0,point=start"),
        std::pair("in_the_first_step", "kill@rank=0,step=1,point=vote"),
        std::pair("in_an_update", "kill@rank=3,step=5,point=update"),
        std::pair("after_the_last_step", "kill@rank=1,step=12,point=publish"),
        std::pair("in_the_closing_section", "kill@rank=0,step=13,point=section"),
        std::pair("of_the_newcomer_on_joining", "kill@rank=1,step=5;kill@member=5,point=join"),
        std::pair("of_the_newcomer_on_reporting", "kill@rank=1,step=5;kill@member=5,point=report"),
        std::pair("of_the_newcomer_in_mid_transfer",
                  "kill@rank=1,step=5;kill@member=5,point=receive"),
        std::pair("of_the_newcomer_once_repaired",
                  "kill@rank=1,step=5;kill@member=5,point=repaired"),
        std::pair("of_two_ranks", "kill@rank=1,step=5;kill@rank=2,point=decided")),
    [](const auto& test) { return test.param.first; });

TEST(Replace, EveryInitialMemberInTurnAndLoseNothing) {
  Scenario job({.inject = "kill@member=1,step=3,point=voted;kill@member=2,step=5,point=update;"
                          "kill@member=3,step=7,point=vote;kill@member=4,step=9,point=commit",
                .restarts = 4,
                .environment = replace_only});
  job.launch();
  job.expect_success();
  EXPECT_EQ(first_holders_at(job, 12), (std::multiset{1, 2, 3, 4}));
  EXPECT_EQ(occurrences(job.output(), ran_start_up), 4);
  EXPECT_EQ(occurrences(job.output(), "ran closing"), 4);
}

TEST(Replace, ADonorThatDiesInMidTransfer) {
  Scenario job({.inject = "kill@rank=1,step=5;kill@point=donate",
                .restarts = 2,
                .flags = {"--replicas", "3"},
                .environment = replace_only,
                .program = worker(6, {"--elements", "600000", "--microbatches", "1"})});
  job.launch();
  job.expect_success();
  EXPECT_EQ(first_holders_at(job, 6), (std::multiset{1, 2, 3, 4}));
}

TEST(Replace, AFrozenWorkerIsKilledAndStartedAgain) {
  Scenario job(
      {.inject = "freeze@rank=2,step=5",
       .restarts = 1,
       .environment = {{"HIGH_AVAILABILITY", "recover"}, {"REGROUP_HEARTBEAT_TIMEOUT", "1s"}}});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.pids_at(12).size(), 4U);
}

TEST(Replace, KeepsEveryBitWithoutExactMode) {
  Words inexact = trainer(6);
  std::erase(inexact, "--exact");
  Scenario fault_free({.workers = 3, .program = inexact});
  fault_free.launch();
  fault_free.expect_exit(0);
  Scenario job({.workers = 3,
                .inject = "kill@rank=1,step=3,point=update",
                .restarts = 1,
                .environment = replace_only,
                .program = inexact});
  job.launch();
  job.expect_exit(0);
  EXPECT_FALSE(read_file(job.folder() / "result").empty());
  EXPECT_TRUE(read_file(job.folder() / "result") == read_file(fault_free.folder() / "result"));
}

TEST(Replace, PassesOnWhatStartUpLeftInMemory) {
  Scenario job({.workers = 2,
                .inject = "kill@member=1,step=1;kill@member=2,generation=1,step=1",
                .restarts = 2,
                .environment = replace_only});
  job.launch();
  job.expect_success();
}

TEST(Replace, DoesNotGuessWhatStartUpLeftInMemory) {
  // Only a job that keeps checkpoints can start all of its workers again.
  for (const bool can_restart : {true, false}) {
    Scenario job({.workers = 2,
                  .inject = "kill@member=1,step=1;kill@member=2,generation=1,point=start",
                  .restarts = 2,
                  .flags = can_restart ? Words{} : no_snapshots,
                  .environment = replace_only});
    job.launch();
    job.expect_exit(can_restart ? 0 : 1);
    EXPECT_THAT(job.output(), HasSubstr("did all the start-up work"));
    if (can_restart) job.expect_reference_result();
  }
}

TEST(Replace, AJobThatBeginsAnewKeepsItsSizeThoughItLacksWorkers) {
  // Rank 1 waits for the spare, which would do the start-up itself if it came after the faults.
  const char* gate = R"(while [ "$RANK$REGROUP_SPARE" = 1 ] && [ ! -e go ]; do sleep 0.01; done
                        exec "$@")";
  Scenario job({.workers = 2,
                .inject = "kill@member=1,step=1;kill@member=2,generation=1,point=start",
                .flags = {"--spares", "1"},
                .program = Words{"sh", "-c", gate, "sh"} + worker()});
  job.launch();
  job.await_member(3);
  std::ofstream(job.folder() / "go").close();
  job.expect_exit(0);
  job.expect_injections_fired();
  EXPECT_THAT(job.output(), HasSubstr("all workers start again, as 2 ranks"));
  job.expect_reference_result();
}

TEST(Replace, UntilTheBudgetIsSpent) {
  Scenario job({.inject = "kill@rank=1,step=3;kill@rank=2,step=6;kill@rank=0,step=9",
                .restarts = 2,
                .flags = saving,
                .environment = replace_only});
  job.launch();
  job.expect_exit(75);
  EXPECT_EQ(job.restarts(), 2);
  EXPECT_EQ(job.last_step(), 8);
}

class FlakyHostOrDevice : public testing::TestWithParam<std::string> {};

TEST_P(FlakyHostOrDevice, IsRefusedAfterThreeFailuresWhileOthersRemain) {
  const std::string variable = GetParam() == "host" ? "REGROUP_HOST_ID" : "REGROUP_DEVICE_ID";
  Scenario job({.workers = 2, .flags = {"--max-world-size", "3"}, .program = worker(0)});
  job.launch();
  int generation = job.await_world(2);
  for (int failures = 0; failures < 3; ++failures) {
    Process& victim = job.add_worker({}, {{variable, "flaky"}});
    generation = job.await_world(3, generation + 1);
    victim.signal(SIGKILL);
    generation = job.await_world(2, generation + 1);
  }
  Process& refused = job.add_worker({}, {{variable, "flaky"}});
  EXPECT_EQ(refused.wait(), 1);
  EXPECT_EQ(occurrences(refused.output(), GetParam() + " 'flaky'"), 1);
  job.add_worker({}, {{variable, "healthy"}});
  job.await_world(3, generation + 1);
  job.expect_success();
}

INSTANTIATE_TEST_SUITE_P(Failing, FlakyHostOrDevice, testing::Values("host", "device"),
                         [](const auto& test) { return test.param; });

// Growing.

TEST(Grow, PastTheFirstSizeAgainAndAgainWhileExtrasWait) {
  Scenario job({.workers = 2, .flags = {"--max-world-size", "5"}, .program = worker(0)});
  job.launch();
  job.await_world(2);
  job.add_worker();
  int generation = job.await_world(3);
  job.signal_rank(0, SIGKILL);
  generation = job.await_world(2, generation + 1);
  for (int i = 0; i < 4; ++i) job.add_worker();
  job.await_member(7);
  generation = job.await_world(5, generation + 1);
  job.signal_rank(1, SIGKILL);
  job.await_world(5, generation + 1);
  job.expect_success();
  const std::vector<int> worlds = job.worlds();
  EXPECT_EQ(*std::max_element(worlds.begin(), worlds.end()), 5);
  EXPECT_EQ(occurrences(job.output(), ran_start_up), 2);
}

TEST(Grow, FromOneRank) {
  Scenario job(
      {.workers = 1, .flags = {"--max-world-size", "2", "--spares", "1"}, .program = worker(0)});
  job.launch();
  job.await_world(2);
  job.signal_rank(0, SIGKILL);
  job.await_world(1, 2);
  job.expect_success();
}

TEST(Grow, ByWholeModelCopiesOnly) {
  Scenario job(
      {.workers = 2, .flags = {"--max-world-size", "6"}, .program = worker(0, {"--pp", "2"})});
  job.launch();
  job.add_worker();
  job.await_member(3);
  job.await_step(job.last_step() + 3);
  EXPECT_EQ(job.commits().back().generation, 0);
  job.add_worker();
  job.await_world(4);
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{2, 4}));
}

TEST(Grow, GoesOnWithoutANewcomerThatDiesInMidTransfer) {
  Scenario job({.workers = 2,
                .inject = "kill@member=3,point=receive",
                .flags = {"--max-world-size", "3"},
                .program = worker(0)});
  job.launch();
  job.await_world(2);
  job.add_worker();
  job.await_world(2, 2);
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{2}));
}

TEST(Grow, BackWithARestartedTrainer) {
  Scenario job({.workers = 3,
                .inject = "kill@rank=0,step=3",
                .restarts = 1,
                .flags = {"--min-world-size", "3"},
                .program = trainer(6)});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{3}));
}

TEST(Shrink, StopsAtTheMinimumSize) {
  Scenario job({.inject = "kill@rank=1,step=3;kill@rank=1,step=6",
                .flags = saving + Words{"--min-world-size", "3"}});
  job.launch();
  job.expect_exit(75);
  EXPECT_EQ(job.worlds(), (std::vector{4, 3}));
  EXPECT_EQ(job.last_step(), 5);
}

struct DifferentWorker {
  std::string name;
  std::string difference;
  Words options = {};
  Environment environment = {};
};

class Refused : public testing::TestWithParam<DifferentWorker> {};

TEST_P(Refused, WithTheDifferenceWhileTheJobGoesOn) {
  Scenario job({.workers = 2, .flags = {"--max-world-size", "3"}, .program = worker(0)});
  job.launch();
  job.await_world(2);
  Process& newcomer = job.add_worker(GetParam().options, GetParam().environment);
  EXPECT_EQ(newcomer.wait(), 1);
  EXPECT_THAT(newcomer.output(), HasSubstr(GetParam().difference));
  job.add_worker();
  job.await_world(3);
  job.expect_success();
}

INSTANTIATE_TEST_SUITE_P(
    Newcomer, Refused,
    testing::Values(DifferentWorker{"more_state", "state 'extra'", {"--extra-state", "1"}},
                    DifferentWorker{"larger_state", "optimizer", {"--elements", "5000"}},
                    DifferentWorker{"group", "ranks 0", {"--extra-group", "1"}},
                    DifferentWorker{"batch", "batching", {"--microbatches", "5"}},
                    DifferentWorker{"mesh", "mesh", {"--tp", "2"}},
                    DifferentWorker{"option", "replicas is 3", {}, {{"REGROUP_REPLICAS", "3"}}}),
    [](const auto& test) { return test.param.name; });

// Leaving.

class Signal : public testing::TestWithParam<int> {};

TEST_P(Signal, ToOneWorkerHandsItsRankOver) {
  // With one copy of the state, only a real handover keeps it.
  Scenario job({.restarts = 3, .flags = {"--replicas", "1"}, .program = worker(0)});
  job.launch();
  job.await_world(4);
  job.signal_rank(0, GetParam());
  job.await_world(3);
  job.expect_success();
  EXPECT_EQ(job.restarts(), 0);
}

void expect_one_step_saved_and_resumable(Scenario& job) {
  job.expect_exit(75);
  EXPECT_EQ(read_file(job.folder() / "saved/latest_checkpointed_iteration.txt"),
            std::to_string(job.last_step()) + '\n');
  job.config.workers = 3;
  job.config.inject.clear();
  job.launch();
  job.expect_success();
}

TEST_P(Signal, ToTheLauncherSavesOneAgreedStep) {
  Scenario job({.flags = saving, .program = worker(0)});
  job.launch();
  job.await_world(4);
  job.launcher().signal(GetParam());
  job.launcher().wait();
  EXPECT_EQ(job.pids_at(job.last_step()).size(), 4U);
  expect_one_step_saved_and_resumable(job);
}

TEST_P(Signal, ToAllWorkersSavesOneAgreedStep) {
  Scenario job({.restarts = 3, .flags = saving, .program = worker(0)});
  job.launch();
  job.await_world(4);
  for (const pid_t pid : job.launcher().session()) {
    if (pid != job.launcher().pid()) ::kill(pid, GetParam());
  }
  expect_one_step_saved_and_resumable(job);
}

INSTANTIATE_TEST_SUITE_P(Leave, Signal, testing::Values(SIGTERM, SIGUSR1),
                         [](const auto& test) { return test.param == SIGTERM ? "TERM" : "USR1"; });

TEST(Leave, HandsTheRankToASpareWhereTheJobMayNotShrink) {
  Scenario job({.flags = {"--spares", "1", "--replicas", "1"},
                .environment = replace_only,
                .program = worker(0)});
  job.launch();
  job.await_member(5);
  job.await_world(4);
  EXPECT_EQ(job.ctl("drain", {"--rank", "2"}), 0);
  job.await_world(4, 1);
  job.expect_success();
  EXPECT_EQ(first_holders_at(job, job.last_step()), (std::multiset{1, 2, 3, 4}));
}

TEST(Leave, SurvivesTheLeaverDyingAsItDonates) {
  Scenario job({.inject = "leave@member=2,step=5;kill@member=2,point=decided"});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{4, 3}));
}

TEST(Leave, FromAMeshCostsOneModelCopy) {
  Scenario job({.inject = "leave@rank=1,step=5",
                .flags = {"--replicas", "1"},
                .program = worker(12, {"--tp", "2"})});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{4, 2}));
}

TEST(Leave, StopsAJobThatCannotDoWithoutTheRank) {
  Scenario job({.inject = "leave@rank=1,step=5", .flags = saving, .environment = replace_only});
  job.launch();
  expect_one_step_saved_and_resumable(job);
}

TEST(Leave, DuringStartUpOrInTheLastStep) {
  Scenario job({.inject = "leave@member=1,point=section;leave@member=2,step=12"});
  job.launch();
  job.expect_success();
}

TEST(Leave, IsADeathWhereHandlersAreOff) {
  Scenario job({.program = worker(0), .extra_args = {"--signals", "0"}});
  job.launch();
  job.await_world(4);
  job.signal_rank(1, SIGTERM);
  job.await_world(3);
  job.expect_success();
  EXPECT_THAT(job.journals().culprits(), testing::ElementsAre(Culprit{Cause::died, 1, 2}));
  EXPECT_THAT(job.output(), HasSubstr("ended by signal 15"));
}

TEST(Leave, WithinTheGracePeriodAlthoughARankHangs) {
  Scenario job({.inject = "hang@rank=1,step=5", .flags = saving + Words{"--grace-period", "5s"}});
  job.launch();
  job.await_injections();
  job.launcher().signal(SIGTERM);
  expect_one_step_saved_and_resumable(job);
}

TEST(Ctl, PausesSavesAndContinues) {
  Scenario job({.flags = saving, .program = worker(0)});
  job.launch();
  job.await_world(4);
  EXPECT_EQ(job.ctl("continue"), 1);
  EXPECT_EQ(job.ctl("pause"), 0);
  job.await_status("the pause", [](const trace::Status& now) { return now.state == "paused"; });
  const std::int64_t step = job.last_step();

  EXPECT_EQ(job.ctl("checkpoint-now"), 0);
  await("the checkpoint", [&] {
    return read_file(job.folder() / "saved/latest_checkpointed_iteration.txt") ==
           std::to_string(step) + '\n';
  });
  job.signal_rank(1, SIGKILL);
  job.await_status("a pause with three ranks", [](const trace::Status& now) {
    return now.state == "paused" && now.world == 3;
  });
  EXPECT_EQ(job.last_step(), step);

  EXPECT_EQ(job.ctl("continue"), 0);
  job.await_world(3);
  job.expect_success();
}

TEST(Ctl, SavesWhileTheJobRunsOn) {
  Scenario job({.flags = saving, .program = worker(0)});
  job.launch();
  job.await_world(4);
  EXPECT_EQ(job.ctl("checkpoint-now"), 0);
  await("the checkpoint", [&] {
    return !read_file(job.folder() / "saved/latest_checkpointed_iteration.txt").empty();
  });
  job.expect_success();
  EXPECT_EQ(job.start({program("regroup"), "checkpoint", "verify", "saved"}).wait(), 0);
}

TEST(Ctl, RefusesWhatCannotBeDone) {
  Scenario job({.workers = 2, .program = worker(0)});
  EXPECT_EQ(job.ctl("pause"), 2);
  job.launch();
  job.await_world(2);
  EXPECT_EQ(job.ctl("drain", {"--rank", "7"}), 1);
  EXPECT_EQ(job.ctl("checkpoint-now"), 1);
  job.expect_success();
  EXPECT_EQ(job.commits().back().generation, 0);
}

}  // namespace
}  // namespace regroup::chaos
