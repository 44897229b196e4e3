#include "tests/buffers/scenarios.hpp"

namespace regroup::chaos {
namespace {

using testing::HasSubstr;

const Words shared_storage{"--layout", "both", "--masters-in-parameters"};

class Buffers : public testing::TestWithParam<Words> {};

// The kills come, in turn: while gradients are half reduced; after a vote, so that survivors may
// apply gradients that they kept through the recovery; and while parameters are half gathered.
TEST_P(Buffers, ShrinkThroughKillsInEachPhase) {
  Scenario job(adopting(5, GetParam(),
                        "kill@rank=1,step=2,op=reduce_scatter;kill@rank=3,step=5,point=voted;"
                        "kill@rank=0,step=7,op=all_gather,group=dp"));
  expect_success(job, {5, 4, 3, 2});
}

TEST_P(Buffers, TakeSparesAndRepairDamage) {
  Scenario job(adopting(3, GetParam(),
                        "kill@rank=0,step=1,op=broadcast;kill@rank=2,step=3,point=update;"
                        "bitflip@rank=1,step=5,state=optimizer/master;"
                        "bitflip@rank=0,step=7,state=optimizer/parameters;"
                        "bitflip@rank=2,step=9,state=history/head"));
  job.config.flags = {"--spares", "2"};
  job.config.environment["HIGH_AVAILABILITY"] = "recover,retry";
  expect_success(job, {3});
  EXPECT_GE(job.journals().faults(Cause::memory).size(), 3U);
}

INSTANTIATE_TEST_SUITE_P(
    Layouts, Buffers,
    testing::Values(Words{"--layout", "flat"}, Words{"--layout", "buckets"},
                    Words{"--layout", "both"}, Words{"--layout", "experts"}, shared_storage,
                    Words{"--layout", "flat", "--masters-in-parameters", "--exact"}),
    [](const auto& each) {
      const Words& words = each.param;
      return words[1] + (words.size() > 2 ? "_shared" : "") + (words.size() > 3 ? "_exact" : "");
    });

TEST(ExpertBuffers, ShrinkAndKeepTheirExperts) {
  Scenario job(adopting(6, {"--layout", "experts"},
                        "kill@rank=3,step=3,op=reduce_scatter,group=expert_dp;"
                        "kill@rank=0,step=6,point=publish;kill@rank=0,step=8,point=voted",
                        {"--ep", "2"}));
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds().front(), 6);
  EXPECT_LT(job.worlds().back(), 6);
}

// During a repair, old and new replica ranges of the master weights lie in the same parameters.
TEST(SharedStorage, SurvivesKillsInTheMiddleOfARepair) {
  Scenario job(adopting(6, shared_storage,
                        "kill@rank=1,step=4;kill@generation=1,point=receive;"
                        "kill@rank=2,step=7;kill@rank=0,generation=3,point=repaired"));
  job.config.flags = {"--replicas", "3"};
  expect_success(job, {6, 4, 2});
}

TEST(SharedStorage, RepairsLostPagesEvenWithoutChecksums) {
  for (const char* checksums : {"on", "off"}) {
    Scenario job(adopting(2, {"--masters-in-parameters"},
                          "poison@rank=1,step=3,state=optimizer/parameters;"
                          "poison@rank=0,step=5,state=optimizer/parameters,point=update;"
                          "poison@rank=1,step=8,state=optimizer/master"));
    job.config.flags = {"--verify-state", checksums};
    expect_success(job, {2});
    expect_repaired_in_place(job, 3);
  }
}

TEST(SharedStorage, RepairsAParameterThatFlipsAfterTheVote) {
  Scenario job(
      adopting(2, shared_storage, "bitflip@rank=1,step=4,state=optimizer/parameters,point=update"));
  expect_success(job, {2});
  expect_repaired_in_place(job, 1);
  EXPECT_THAT(job.output(), HasSubstr("'optimizer/master' ["));
}

TEST(SharedStorage, RollsBackWhenTheOnlyCopyIsHit) {
  Scenario job(adopting(1, shared_storage, "bitflip@step=6,state=optimizer/parameters"));
  job.config.flags = {"--checkpoint-dir", "saved", "--checkpoint-every", "2"};
  expect_success(job, {1});
  EXPECT_THAT(job.journals().strategies(), testing::Contains(strategy::roll_back));
}

TEST(BufferCheckpoints, ResumeInAnyLayoutWithOrWithoutSharedStorage) {
  Scenario job(adopting(3, shared_storage, "kill@rank=2,step=4"));
  job.config.flags = {"--checkpoint-dir", "saved"};
  job.config.environment["HIGH_AVAILABILITY"] = "dump";
  job.launch();
  job.expect_exit(75);

  job.config.workers = 4;
  job.config.extra_args = {"--layout", "flat"};
  job.config.inject = "kill@rank=0,step=7";
  job.launch();
  job.expect_exit(75);

  job.config.workers = 3;
  job.config.extra_args = {"--layout", "experts", "--masters-in-parameters"};
  job.config.inject = "";
  expect_success(job, {3, 4, 3});
}

}  // namespace
}  // namespace regroup::chaos
