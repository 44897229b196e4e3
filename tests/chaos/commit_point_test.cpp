// A commit point inside the body, and writes between calls of run(), through faults.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <tuple>

#include "tests/chaos/scenario.hpp"

namespace regroup::chaos {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;

const Words committing{"--commit", "1", "--run-length", "4"};

/// A kind of fault, a point, and a step. The calls of run() end with steps 4, 8 and 12.
using FaultAt = std::tuple<std::string, std::string, int>;

std::string label_of(const testing::TestParamInfo<FaultAt>& info) {
  const auto& [kind, point, step] = info.param;
  return kind + '_' + point + '_' + std::to_string(step);
}

/// Checksums must not mistake the body's own writes for damage.
void expect_no_damage(const Scenario& job) {
  EXPECT_THAT(job.journals().faults(Cause::memory), IsEmpty());
  EXPECT_EQ(occurrences(job.output(), phrase::damaged), 0);
}

class CommitInBody : public testing::TestWithParam<FaultAt> {
 protected:
  static std::string injection() {
    const auto& [kind, point, step] = GetParam();
    return kind + "@rank=1,point=" + point + ",step=" + std::to_string(step);
  }
};

TEST_P(CommitInBody, CostsNoStepAsTheJobGoesOn) {
  Scenario job({.inject = injection(), .extra_args = committing});
  job.launch();
  job.expect_success();
  expect_no_damage(job);
}

TEST_P(CommitInBody, CostsNoStepWithAReplacementThatCatchesUp) {
  Scenario job({.inject = injection(),
                .restarts = 1,
                .environment = {{"HIGH_AVAILABILITY", "retry,recover"}},
                .extra_args = committing});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), std::vector{4});
  expect_no_damage(job);
}

TEST_P(CommitInBody, CostsNoStepThroughAnEmergencyCheckpoint) {
  Scenario job({.inject = injection(),
                .flags = saving,
                .environment = {{"HIGH_AVAILABILITY", "dump"}},
                .extra_args = committing});
  job.launch();
  job.expect_exit(75);
  job.config.inject.clear();
  job.config.workers = 3;
  job.launch();
  job.expect_success();
}

INSTANTIATE_TEST_SUITE_P(EveryPoint, CommitInBody,
                         testing::Combine(testing::Values("kill", "abort"),
                                          testing::Values("compute", "vote", "voted", "update",
                                                          "commit", "publish"),
                                          testing::Values(8, 9)),
                         label_of);

TEST(CatchingUp, UndoesWritesWithNoChecksumsToShowThem) {
  Scenario job({.inject = "kill@rank=1,step=6;kill@rank=2,step=10",
                .restarts = 1,
                .flags = saving + Words{"--verify-state", "off"},
                .environment = {{"HIGH_AVAILABILITY", "recover"}},
                .extra_args = committing});
  job.launch();
  job.expect_exit(75);
  job.config.inject.clear();
  job.launch();
  job.expect_success();
}

TEST(TornCopy, IsLeftOutAndTheOthersKeepTheStep) {
  Scenario job({.extra_args = committing + Words{"--tear-at", "6"}});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{4, 3}));
  EXPECT_EQ(job.pids_at(6).size(), 3U);
}

TEST(TornCopy, IsNeverSaved) {
  Scenario job({.workers = 1, .flags = saving, .extra_args = committing + Words{"--tear-at", "6"}});
  job.launch();
  job.expect_exit(75);
  EXPECT_EQ(job.saved_step(), 4);  // The end of the first run.
  EXPECT_THAT(job.output(), HasSubstr("up to 5, are lost"));
  job.config.extra_args = committing;
  job.launch();
  job.expect_exit(0);
}

}  // namespace
}  // namespace regroup::chaos
