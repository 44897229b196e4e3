// Damaged memory is named and rewritten, and no process is lost over it.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/chaos/scenario.hpp"

namespace regroup::chaos {
namespace {

using testing::Contains;
using testing::Field;
using testing::HasSubstr;
using testing::StartsWith;

/// Large enough for several blocks and pages in each shard.
Words large_worker() { return worker(12, {"--elements", "60000"}); }

const Words saving_every_other{"--checkpoint-dir", "saved", "--checkpoint-every", "2"};

/// How the log names damaged memory.
const std::string has_damage = "has " + phrase::damaged + " memory";

/// Runs the job, which must get over its damage by that strategy with its four processes.
void expect_repaired_in_place(Scenario& job, const std::string& wanted = strategy::repair) {
  job.launch();
  job.expect_success();
  EXPECT_THAT(job.journals().decisions(wanted), Contains(Field(&trace::Decided::world, 4)));
  EXPECT_EQ(job.pids_at(12), job.pids_at(1));
}

void expect_rank_1_blamed(const Scenario& job, const std::string& evidence) {
  EXPECT_THAT(job.journals().culprits(), Contains(Culprit{Cause::memory, 1, 2}));
  EXPECT_THAT(job.journals().evidence(Cause::memory, 1), Contains(StartsWith(evidence)));
}

void expect_roll_back_because(const Scenario& job, const std::string& why) {
  EXPECT_THAT(job.journals().decisions(strategy::roll_back),
              Contains(Field(&trace::Decided::summary, HasSubstr(why))));
}

TEST(DamagedPage, ThatStateSharesWithOtherDataIsReportedAndRepaired) {
  Scenario job({.inject = "poison@rank=1,step=5,state=ledger,point=vote"});
  expect_repaired_in_place(job);
  EXPECT_THAT(job.output(), HasSubstr(has_damage + ": 'ledger' [0, 1)"));
}

struct Damage {
  const char* kind;
  const char* state;
  const char* point;
};

class DamagedMemory : public testing::TestWithParam<Damage> {};

TEST_P(DamagedMemory, IsRepairedInPlace) {
  const auto [kind, state, point] = GetParam();
  Scenario job({.inject = std::string(kind) + "@rank=1,step=5,state=" + state + ",point=" + point,
                .program = large_worker()});
  expect_repaired_in_place(job);
  expect_rank_1_blamed(job, std::string("'") + state + "' [");
}

INSTANTIATE_TEST_SUITE_P(Memory, DamagedMemory,
                         testing::Values(Damage{"bitflip", "optimizer/master", "compute"},
                                         Damage{"bitflip", "optimizer/exp_avg", "update"},
                                         Damage{"bitflip", "optimizer/exp_avg_sq", "publish"},
                                         Damage{"bitflip", "optimizer/parameters", "compute"},
                                         Damage{"bitflip", "ledger", "vote"},
                                         Damage{"poison", "optimizer/master", "compute"},
                                         Damage{"poison", "optimizer/exp_avg", "commit"},
                                         Damage{"poison", "optimizer/parameters", "compute"}),
                         [](const testing::TestParamInfo<Damage>& each) {
                           std::string name = std::string(each.param.kind) + "_" +
                                              each.param.state + "_" + each.param.point;
                           std::ranges::replace(name, '/', '_');
                           return name;
                         });

TEST(Memory, DamageFoundInAnUpdateDoesNotRedoTheStep) {
  Scenario job({.inject = "bitflip@rank=1,step=5,point=update",
                .environment = {{"REGROUP_TRANSPORT", "ucx"}},
                .program = large_worker()});
  expect_repaired_in_place(job);
  for (const Commit& commit : job.commits()) EXPECT_EQ(commit.generation, commit.step <= 5 ? 0 : 1);
}

TEST(Memory, InPerRankStateNeverReachesItsMirror) {
  for (const std::string next : {"abort@rank=2,step=6,point=vote", "kill@rank=1,step=6"}) {
    Scenario job({.inject = "bitflip@rank=1,step=5,point=commit,state=own;" + next,
                  .restarts = 1,
                  .environment = {{"HIGH_AVAILABILITY", "retry,recover"}}});
    job.launch();
    job.expect_success();
  }
}

TEST(Memory, ThatOnlyARecoveryFindsNeverReachesAMirror) {
  Scenario job(
      {.inject =
           "abort@rank=1,step=6,point=commit;bitflip@rank=1,generation=0,point=report,state=own"});
  job.launch();
  job.expect_success();
}

TEST(Memory, ThatIsNeverRepairedDoesNotReturnWithItsMember) {
  // The loss of rank 0 costs its partner the rank, until the replacement has come.
  Scenario job(
      {.inject = "kill@rank=0,step=5,point=vote;bitflip@rank=1,generation=0,point=report,state=own",
       .restarts = 1,
       .program = worker(0, {"--tp", "2"})});
  job.launch();
  job.launcher().await_output("grew from 2 to 4 ranks");
  job.finish();
  job.expect_success();
}

TEST(Memory, ADamagedSavedCopyIsNotRestoredFrom) {
  Scenario job({.inject = "bitflip@rank=1,step=5,state=own;abort@rank=2,step=5,point=vote"});
  expect_repaired_in_place(job);
  EXPECT_THAT(job.output(), HasSubstr(has_damage + ": 'own'"));
}

TEST(Memory, TwoFlipsInOneStepDoNotUndoEachOther) {
  Scenario job({.inject = "bitflip@rank=1,step=5;bitflip@rank=1,step=5,point=vote"});
  expect_repaired_in_place(job);
}

TEST(Memory, DamagedCountersGiveNoBodyTheWrongMicrobatches) {
  Scenario job({.inject = "bitflip@rank=1,step=4,point=commit,state=regroup/counters"});
  expect_repaired_in_place(job);
  EXPECT_THAT(job.output(), HasSubstr(has_damage + ": 'regroup/counters' [0, 2)"));
}

/// Runs two ranks, which both suffer the fault just before one vote.
void survive_on_every_copy(const std::string& fault, const std::string& wanted) {
  const std::string entry = fault + ",step=5,point=vote,rank=";
  Scenario job({.workers = 2,
                .inject = entry + "0;" + entry + "1",
                .flags = saving_every_other,
                .program = large_worker()});
  job.launch();
  job.expect_success();
  EXPECT_THAT(job.journals().strategies(), Contains(wanted));
}

TEST(DamageToEveryCopy, OfOneBlockRollsBack) {
  survive_on_every_copy("bitflip@state=ledger", strategy::roll_back);
}

TEST(DamageToEveryCopy, OfDerivedMemoryIsPublishedOver) {
  survive_on_every_copy("bitflip@state=optimizer/parameters", strategy::repair);
}

TEST(DamageToEveryCopy, IsNoWriteEvenIfTheSamePageIsLost) {
  survive_on_every_copy("poison@state=optimizer/parameters", strategy::repair);
}

TEST(Memory, ADamagedCopyIsNeverADonor) {
  // The damage is still unknown when the repair is planned. Rank 1 may still be publishing step 4
  // when rank 0 dies, so the bit flip names no step.
  Scenario job({.inject = "bitflip@rank=1,generation=0,point=report;kill@rank=0,step=5",
                .flags = {"--replicas", "3"},
                .program = large_worker()});
  job.launch();
  job.expect_success();
  EXPECT_THAT(job.output(), HasSubstr(has_damage));
  EXPECT_EQ(job.worlds(), (std::vector{4, 3}));
}

TEST(Memory, ADamagedCopyIsNeverSaved) {
  Scenario job({.inject = "bitflip@rank=1,step=4,point=publish,state=optimizer/exp_avg",
                .flags = saving_every_other,
                .program = large_worker(),
                .extra_args = {"--precision-at", "6", "--back-to", "4"}});
  job.launch();
  job.expect_success();
  EXPECT_THAT(job.journals().recoveries(), Contains(4));
  EXPECT_THAT(job.journals().strategies(), Contains(strategy::roll_back));
}

TEST(Memory, AnEmergencyCheckpointTakesDamagedBlocksFromOtherCopies) {
  Scenario job({.inject = "bitflip@rank=1,step=5,point=update",
                .flags = {"--checkpoint-dir", "saved"},
                .environment = {{"HIGH_AVAILABILITY", "dump"}},
                .program = large_worker()});
  job.launch();
  job.expect_exit(75);
  EXPECT_EQ(job.saved_step(), 5);
  job.config.inject.clear();
  job.launch();
  job.expect_success();
}

TEST(Memory, TheOnlyCopyRollsBack) {
  Scenario job({.inject = "poison@rank=1,step=6",
                .flags = saving_every_other + Words{"--replicas", "1"},
                .program = large_worker()});
  expect_repaired_in_place(job, strategy::roll_back);
  expect_roll_back_because(job, "no copy is left of 'optimizer/");
}

TEST(Memory, TheOnlyCopyWithNoCheckpointEndsTheJob) {
  Scenario job({.inject = "bitflip@rank=1,step=6",
                .flags = no_snapshots + Words{"--replicas", "1"},
                .program = large_worker()});
  job.launch();
  job.expect_exit(1);
  EXPECT_EQ(job.journals().ending(), Terminated::Reason::state_lost);
  EXPECT_THAT(job.output(), HasSubstr("no copy is left of 'optimizer/"));
}

TEST(Memory, AMajorityOfCopiesOutvotesOneThatHasDiverged) {
  Scenario job({.inject = "diverge@rank=1,step=4,point=commit,state=optimizer/exp_avg",
                .flags = {"--replicas", "3", "--compare-every", "4"},
                .program = large_worker()});
  expect_repaired_in_place(job);
  expect_rank_1_blamed(job, "'optimizer/exp_avg'");
}

TEST(Memory, TwoCopiesThatDisagreeRollBackToWhenTheyLastAgreed) {
  Scenario job({.inject = "diverge@rank=1,step=6,state=optimizer/master",
                .flags = saving_every_other + Words{"--compare-every", "4"},
                .program = large_worker()});
  expect_repaired_in_place(job, strategy::roll_back);
  EXPECT_THAT(job.output(), HasSubstr("disagree, and none can be blamed"));
  EXPECT_THAT(job.journals().recoveries(), Contains(4));
}

}  // namespace
}  // namespace regroup::chaos
