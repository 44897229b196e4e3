// Meshes that shrink, and programs that use groups with no steps.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <tuple>

#include "tests/chaos/scenario.hpp"

namespace regroup::chaos {
namespace {

using testing::HasSubstr;

const Words tp2_pp2{"--tp", "2", "--pp", "2"};

TEST(MeshShrinks, ByOneModelCopyIn3D) {
  Scenario job(
      {.workers = 8, .inject = "kill@rank=5,step=5,group=tp", .program = worker(12, tp2_pp2)});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{8, 4}));
  EXPECT_EQ(job.journals().standbys(), 3);
}

TEST(MeshShrinks, AndSurvivorsOfTwoBrokenCopiesCombine) {
  // Members 1 and 4 are in different copies of the model, and have different model coordinates.
  Scenario job({.workers = 8,
                .inject = "kill@member=1,step=5,point=vote;kill@member=4,point=report",
                .program = worker(12, tp2_pp2)});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{8, 4}));
}

TEST(MeshShrinks, AndALeftOverMemberLaterReplacesOneWithItsCoordinates) {
  Scenario job({.workers = 6,
                .inject = "kill@member=1,step=4;kill@member=4,step=8,point=voted",
                .program = worker(12, {"--tp", "2"})});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{6, 4}));
  EXPECT_EQ(job.pids_at(12).size(), 4U);
}

TEST(MeshShrinks, AlthoughALeftOverDonorDies) {
  Scenario job({.workers = 6,
                .inject = "kill@member=1,step=5;kill@member=2,point=decided",
                .program = worker(12, {"--tp", "2"})});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{6, 4}));
}

TEST(MeshShrinks, BeforeTheJobKnowsItsMesh) {
  Scenario job({.inject = "kill@rank=1,point=join", .program = worker(12, {"--tp", "2"})});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{2}));
}

TEST(MeshShrinks, BelowOneCopyBeforeTheJobKnowsItsMeshIsAFailure) {
  Scenario job(
      {.workers = 2, .inject = "kill@rank=1,point=section", .program = raw({"late-mesh"})});
  job.launch();
  job.expect_exit(1);
  EXPECT_THAT(job.output(), HasSubstr("no step was committed"));
}

TEST(MeshShrinks, DuringStartUp) {
  Scenario job({.inject = "kill@rank=1,point=section", .program = worker(12, {"--pp", "2"})});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{2}));
}

TEST(MeshShrinks, DuringTheClosingSection) {
  Scenario job(
      {.inject = "kill@rank=1,step=13,point=section", .program = worker(12, {"--tp", "2"})});
  job.launch();
  job.expect_success();
}

TEST(MeshShrinks, WithExpertParallelism) {
  Scenario job({.workers = 6,
                .inject = "kill@rank=1,step=4,op=all_to_all;kill@rank=3,step=9,point=voted",
                .program = worker(12, {"--ep", "2"})});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{6, 4, 2}));
}

TEST(MeshShrinks, WithContextParallelism) {
  Scenario job({.workers = 6,
                .inject = "kill@rank=0,step=4,group=cp;kill@rank=3,step=7;kill@rank=1,step=10",
                .program = worker(12, {"--cp", "2"})});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{6, 4, 2}));
}

TEST(MeshShrinks, WithTensorContextAndExpertParallelismThroughUcx) {
  Scenario job({.workers = 8,
                .inject = "kill@rank=2,step=5,point=collective",
                .environment = {{"REGROUP_TRANSPORT", "ucx"}},
                .program = worker(12, {"--tp", "2", "--cp", "2", "--ep", "2"})});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{8, 4}));
}

TEST(MeshShrinks, AndGrowsBackWithOneRestartedWorker) {
  Scenario job({.workers = 8,
                .inject = "kill@rank=6,step=5",
                .restarts = 1,
                .environment = {{"HIGH_AVAILABILITY", "elastic-training"}},
                .program = worker(0, tp2_pp2)});
  job.launch();
  job.await_world(8, 1);
  job.expect_success();
}

TEST(MeshShrinks, AndALeftOverMemberReturnsAfterSittingOutStartUp) {
  Scenario job({.inject = "kill@member=1,point=section",
                .restarts = 1,
                .environment = {{"HIGH_AVAILABILITY", "elastic-training"}},
                .program = worker(0, {"--tp", "2"})});
  job.launch();
  job.await_world(4);
  job.expect_success();
}

TEST(MeshShrinks, NoFurtherThanOneCopy) {
  Scenario job(
      {.workers = 2, .inject = "kill@rank=1,step=5", .program = worker(12, {"--tp", "2"})});
  job.launch();
  job.expect_exit(75);
  EXPECT_THAT(job.output(), HasSubstr("too few members"));
}

TEST(Trainer, ShrinksIn3D) {
  Scenario job(
      {.workers = 8, .inject = "kill@rank=3,step=3,op=send", .program = trainer(5, tp2_pp2)});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{8, 4}));
}

TEST(Trainer, ShrinksWithExperts) {
  Scenario job(
      {.inject = "kill@rank=2,step=3,op=all_to_all", .program = trainer(5, {"--ep", "2"})});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{4, 2}));
}

// Groups alone.

using OperationCase = std::tuple<std::string, std::string>;
class PeerKilledInside : public testing::TestWithParam<OperationCase> {};

TEST_P(PeerKilledInside, LeavesBuffersAloneAfterTheThrow) {
  const auto& [operation, transport] = GetParam();
  const std::string kind =
      operation == "async" ? "all_reduce" : operation.substr(0, operation.find("_v"));
  Scenario job({.workers = 3,
                .inject = "kill@member=2,op=" + kind,
                .environment = {{"REGROUP_TRANSPORT", transport}},
                .program = raw({"operation", operation})});
  job.launch();
  job.expect_exit(0);
  EXPECT_EQ(occurrences(job.output(), "buffers were left alone"), 2);
}

INSTANTIATE_TEST_SUITE_P(
    EveryOperation, PeerKilledInside,
    testing::Combine(testing::Values("barrier", "all_reduce", "reduce", "broadcast", "all_gather",
                                     "all_gather_v", "reduce_scatter", "reduce_scatter_v", "gather",
                                     "scatter", "all_to_all", "all_to_all_v", "send", "recv",
                                     "async"),
                     testing::Values("auto", "ucx")),
    [](const auto& test) { return std::get<0>(test.param) + '_' + std::get<1>(test.param); });

TEST(RawProgram, KeepsItsGroupsThroughResizes) {
  Scenario job({.workers = 5,
                .inject = "kill@member=2,op=all_gather;kill@member=1,generation=1,op=all_gather",
                .program = raw({"lists", "3"})});
  job.launch();
  job.expect_exit(0);
  // The list is 4, 2, 0, of which a world of three has 2 and 0.
  EXPECT_EQ(occurrences(job.output(), "list: 2 0\n"), 2);
  EXPECT_EQ(occurrences(job.output(), "list: not a member\n"), 1);
}

class Mismatch : public testing::TestWithParam<std::tuple<std::string, std::string, std::string>> {
};

TEST_P(Mismatch, EndsEveryRankAndShowsBothSides) {
  const auto& [what, one_side, other_side] = GetParam();
  Scenario job({.workers = 3, .restarts = 3, .program = raw({"mismatch", what})});
  job.launch();
  job.expect_exit(1);
  EXPECT_EQ(job.journals().ending(), Terminated::Reason::mismatch);
  EXPECT_EQ(occurrences(job.output(), "ended by a mismatch"), 3);
  EXPECT_GE(occurrences(job.output(), one_side), 3);
  EXPECT_GE(occurrences(job.output(), other_side), 3);
  EXPECT_EQ(job.restarts(), 0);
}

INSTANTIATE_TEST_SUITE_P(EveryField, Mismatch,
                         testing::Values(std::tuple("operation", "all_reduce", "broadcast"),
                                         std::tuple("count", "1000", "999"),
                                         std::tuple("type", "float32", "int32"),
                                         std::tuple("root", "root 0", "root 1")),
                         [](const auto& test) { return std::get<0>(test.param); });

}  // namespace
}  // namespace regroup::chaos
