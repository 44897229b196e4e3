// Who is blamed for a hang, and who is named as a straggler, among real processes.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <csignal>
#include <sstream>

#include "recovery/control/client.hpp"
#include "src/base/network_interface.hpp"
#include "src/trace/status.hpp"
#include "tests/chaos/scenario.hpp"

namespace regroup::chaos {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

/// A loaded machine may hold a healthy process up, but not for this long.
const Words impatient{"--op-timeout", "2s", "--heartbeat-timeout", "2s"};

Words blame_worker(const char* name) { return {program("blame_worker"), name}; }

std::string name_of(int rank) {
  return "rank " + std::to_string(rank) + " (member " + std::to_string(rank + 1) + ")";
}

/// Of every journal in the run folder.
std::string journals(const Scenario& job) {
  std::string text;
  for (const auto& entry : std::filesystem::directory_iterator(job.folder() / "run/trace")) {
    if (entry.path().extension() == ".jsonl") text += read_file(entry.path());
  }
  return text;
}

void expect_only_blamed(const Scenario& job, int rank) {
  const std::string output = job.output();
  EXPECT_THAT(output, HasSubstr("warning: " + name_of(rank) + " hangs: it has held up"));
  EXPECT_EQ(occurrences(output, "warning: rank "), 1) << "another rank is blamed too";
  EXPECT_EQ(occurrences(output, "the stack of"), 1);
}

/// Empty until the job has a coordinator.
trace::Status status_of(const Scenario& job) {
  std::string format;
  std::string address;
  std::string key;
  std::istringstream(read_file(job.folder() / "run/contact")) >> format >> address >> key;
  if (key.empty()) return {};
  return trace::parse_status(
      send_command(parse_address(address), {key, protocol::Command::Verb::status}).text);
}

class Hang : public testing::TestWithParam<int> {};

TEST_P(Hang, IsBlamedOnExactlyThatRank) {
  const int rank = GetParam();
  // Points that leave the others waiting in different groups.
  const char* where = std::array{"compute", "collective,group=tp", "update"}[rank % 3];
  Scenario job({.workers = 8,
                .inject = "hang@rank=" + std::to_string(rank) + ",step=3,point=" + where,
                .flags = impatient + Words{"--spares", "1"},
                .program = worker(4, {"--tp", "2", "--pp", "2", "--elements", "100"})});
  job.launch();
  job.expect_success();
  expect_only_blamed(job, rank);
  EXPECT_EQ(job.worlds(), std::vector{8});
  EXPECT_THAT(job.output(), HasSubstr("held up 7 ranks"));
  EXPECT_THAT(job.output(), HasSubstr("replaced 1 of 8 ranks"));
  EXPECT_THAT(journals(job), HasSubstr("regroup::Injector::"));
}

INSTANTIATE_TEST_SUITE_P(EveryRankOfTp2Pp2Dp2, Hang, testing::Range(0, 8));

TEST(Hangs, WorkUnderWayDoesNotMakeAStuckRankPartOfACycle) {
  Scenario job({.workers = 3, .flags = impatient, .program = blame_worker("stuck-with-work")});
  EXPECT_EQ(job.launch().wait(), 0);
  expect_only_blamed(job, 1);
  EXPECT_THAT(job.output(), HasSubstr("reading shard 17"));
  EXPECT_THAT(job.output(), HasSubstr("load_a_batch_for_ever()"));
}

TEST(Hangs, TheMemberThatHostsTheCoordinatorIsBlamedLikeAnyOther) {
  Scenario job({.inject = "hang@rank=0,step=3", .program = worker(4)});
  const std::string port = std::to_string(free_port());
  std::vector<Process*> workers;
  for (const char* rank : {"0", "1", "2"}) {
    workers.push_back(&job.start_worker({{"RANK", rank},
                                         {"WORLD_SIZE", "3"},
                                         {"MASTER_PORT", port},
                                         {"REGROUP_RUN_DIR", "run"},
                                         {"REGROUP_OP_TIMEOUT", "2s"},
                                         {"REGROUP_HEARTBEAT_TIMEOUT", "2s"}}));
  }
  EXPECT_EQ(workers[0]->wait(), 128 + SIGKILL);
  EXPECT_EQ(workers[1]->wait(), 0);
  EXPECT_EQ(workers[2]->wait(), 0);
  job.expect_reference_result();
  EXPECT_THAT(journals(job), HasSubstr("it has held up 2 ranks"));
  EXPECT_THAT(journals(job), HasSubstr("regroup::Injector::"));
}

TEST(Hangs, ACycleIsTheProgramsBugAndIsNotRetried) {
  Scenario job({.restarts = 3, .flags = impatient, .program = blame_worker("cycle")});
  EXPECT_EQ(job.launch().wait(), 1);
  const std::string output = job.output();
  EXPECT_THAT(output, HasSubstr("the program has a bug: 4 ranks"));
  EXPECT_THAT(output, HasSubstr("rank 0 is in all_reduce(sum) of 4 float32, operation 3 of group "
                                "tp, which rank 1 has not reached"));
  EXPECT_THAT(output, HasSubstr("rank 1 is in all_reduce(sum) of 4 float32, operation 3 of group "
                                "dp, which rank 3 has not reached"));
  EXPECT_THAT(output, Not(ContainsRegex("recovered|hangs|starting another")));
}

TEST(Hangs, ALateRankWhoseOtherThreadWaitsIsNoCycle) {
  Scenario job({.workers = 2, .flags = impatient, .program = blame_worker("late-with-thread")});
  EXPECT_EQ(job.launch().wait(), 0);
  EXPECT_THAT(job.output(), ContainsRegex("rank 0 .*it has held up 1 rank"));
  EXPECT_THAT(job.output(), HasSubstr("recovered"));
}

TEST(Hangs, ACycleThroughAnotherThreadIsNotRetried) {
  Scenario job({.workers = 2, .flags = impatient, .program = blame_worker("cycle-with-thread")});
  EXPECT_EQ(job.launch().wait(), 1);
  EXPECT_THAT(job.output(), HasSubstr("the program has a bug: 2 ranks"));
  EXPECT_THAT(job.output(), Not(HasSubstr("recovered")));
}

TEST(LongPhase, OfAnotherThreadIsNotRenewedForEver) {
  Scenario job({.workers = 2, .flags = impatient, .program = blame_worker("hang-behind-marks")});
  EXPECT_EQ(job.launch().wait(), 0);
  expect_only_blamed(job, 0);
}

TEST(LongPhase, OutlastsTheOperationTimeoutOfEveryRank) {
  Scenario job({.workers = 3, .flags = impatient, .program = blame_worker("evaluate")});
  job.launch();
  await("the phase to show", [&] {
    const trace::Status status = status_of(job);
    return !status.members.empty() && status.members[0].phase == "evaluation";
  });
  EXPECT_EQ(job.launcher().wait(), 0);
  EXPECT_THAT(job.output(), Not(HasSubstr("warning")));
}

TEST(LongPhase, EndsAtItsLimit) {
  Scenario job({.workers = 3, .flags = impatient, .program = blame_worker("overstay")});
  EXPECT_EQ(job.launch().wait(), 0);
  expect_only_blamed(job, 0);
  EXPECT_THAT(job.output(), HasSubstr("its long phase 'evaluation' is overdue"));
}

TEST(Python, MarksALongPhaseAndGivesItsOwnStack) {
#ifdef PYTHON
  Scenario job({.workers = 2,
                .flags = impatient,
                .environment = {{"PYTHONPATH", PYTHON_PACKAGES}},
                .program = {PYTHON, PYTHON_WORKER}});
  EXPECT_EQ(job.launch().wait(), 0);
  expect_only_blamed(job, 1);
  EXPECT_THAT(job.output(), ContainsRegex("worker.py', line [0-9]+, in fetch_for_ever"));
  EXPECT_THAT(journals(job), HasSubstr("python's loss"));
#else
  GTEST_SKIP() << "the Python extension is not built; see scripts/setup test";
#endif
}

/// Shares of 3, 2 and 2 microbatches, on two stages of unequal weight.
Config paced(const std::string& inject, const Words& flags = {}) {
  return {.workers = 6, .inject = inject, .flags = flags, .program = blame_worker("pace")};
}

TEST(Straggler, ARankThatIsThirtyPercentSlowerIsNamed) {
  Scenario job(paced("slow@rank=4,step=2,by=30%", {"--spares", "1"}));
  job.launch();
  job.await_output("is a straggler");
  const trace::Status status = status_of(job);
  job.finish();
  EXPECT_EQ(job.launcher().wait(), 0);
  job.expect_injections_fired();
  EXPECT_THAT(job.output(), ContainsRegex("rank 4 .* straggler: [23].% slower.*in compute"));
  EXPECT_EQ(occurrences(job.output(), "is a straggler"), 1);
  EXPECT_THAT(job.output(), Not(HasSubstr("takes over")));
  EXPECT_EQ(status.members.at(4).late_in, "compute");
  EXPECT_EQ(status.spares, 1);
  EXPECT_EQ(status.member_losses, 5);
}

TEST(Straggler, IsSwappedForASpareByOption) {
  Scenario job(paced("slow@rank=1,step=2,point=update,by=500%",
                     {"--spares", "1", "--replace-stragglers", "on"}));
  job.launch();
  job.await_output("member 2 has left");
  const trace::Status status = status_of(job);
  job.finish();
  EXPECT_EQ(job.launcher().wait(), 0);
  EXPECT_THAT(job.output(), ContainsRegex("rank 1 .* straggler: .*in update"));
  EXPECT_THAT(job.output(), ContainsRegex("regrouped in .*: replaced 1 of 6 ranks"));
  EXPECT_EQ(status.world, 6);
  EXPECT_TRUE(status.faults.empty());
}

/// BLAME_STEPS makes it longer.
TEST(Straggler, AHealthyRunNamesNobody) {
  const char* wanted = std::getenv("BLAME_STEPS");
  const int steps = wanted != nullptr ? std::stoi(wanted) : 300;
  Scenario job(paced(""));
  job.launch();
  for (int step = 100; step <= steps; step += 100) {
    await("step " + std::to_string(step), [&] { return status_of(job).step >= step; });
  }
  job.finish();
  EXPECT_EQ(job.launcher().wait(), 0);
  EXPECT_THAT(job.output(), Not(HasSubstr("straggler")));
}

}  // namespace
}  // namespace regroup::chaos
