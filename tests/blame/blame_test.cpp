// Who is blamed for a hang, and who is named as a straggler, among real processes.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "tests/chaos/scenario.hpp"
#include "tests/support/ports.hpp"

namespace regroup::chaos {
namespace {

using testing::Contains;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::Field;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::StartsWith;

/// A loaded machine may hold a healthy process up, but not for this long.
const Words short_timeouts{"--op-timeout", "2s", "--heartbeat-timeout", "2s"};

Words blame_worker(const char* name) { return {program("blame_worker"), name}; }

/// The job has blamed that initial rank for a hang and taken its stack, and has blamed nobody else.
void expect_only_blamed(const Scenario& job, int rank) {
  const Journals journals = job.journals();
  EXPECT_THAT(journals.culprits(), ElementsAre(Culprit{Cause::hung, rank, rank + 1}));
  EXPECT_THAT(journals.evidence(Cause::hung, rank), ElementsAre(StartsWith("it has held up")));
  EXPECT_THAT(journals.stragglers(), IsEmpty());
  EXPECT_THAT(journals.stacks(),
              ElementsAre(Field(&trace::Stack::member, static_cast<MemberId>(rank + 1))));
  EXPECT_THAT(job.output(), HasSubstr(phrase::warning + ": rank " + std::to_string(rank)));
}

void expect_stack_in_injected_hang(const Scenario& job) {
  EXPECT_THAT(job.journals().stacks(),
              Contains(Field(&trace::Stack::text, HasSubstr("regroup::Injector::"))));
}

/// The job has ended on a deadlock, with no attempt to get past it.
void expect_not_retried(const Scenario& job) {
  const Journals journals = job.journals();
  EXPECT_EQ(journals.ending(), Terminated::Reason::mismatch);
  EXPECT_THAT(journals.strategies(), IsEmpty());
  EXPECT_THAT(journals.recoveries(), IsEmpty());
  EXPECT_THAT(journals.faults(Cause::hung), IsEmpty());
  EXPECT_EQ(job.restarts(), 0);
}

class Hang : public testing::TestWithParam<int> {};

TEST_P(Hang, IsBlamedOnExactlyThatRank) {
  const int rank = GetParam();
  // Points that leave the others waiting in different groups.
  const char* where = std::array{"compute", "collective,group=tp", "update"}[rank % 3];
  Scenario job({.workers = 8,
                .inject = "hang@rank=" + std::to_string(rank) + ",step=3,point=" + where,
                .flags = short_timeouts + Words{"--spares", "1"},
                .program = worker(4, {"--tp", "2", "--pp", "2", "--elements", "100"})});
  job.launch();
  job.expect_success();
  expect_only_blamed(job, rank);
  EXPECT_EQ(job.worlds(), std::vector{8});
  EXPECT_THAT(job.journals().evidence(Cause::hung, rank), Contains(HasSubstr("held up 7 ranks")));
  EXPECT_THAT(job.journals().decisions(strategy::replace),
              Contains(Field(&trace::Decided::world, 8)));
  expect_stack_in_injected_hang(job);
}

INSTANTIATE_TEST_SUITE_P(EveryRankOfTp2Pp2Dp2, Hang, testing::Range(0, 8));

TEST(Hangs, WorkUnderWayDoesNotMakeAStuckRankPartOfACycle) {
  Scenario job({.workers = 3, .flags = short_timeouts, .program = blame_worker("stuck-with-work")});
  EXPECT_EQ(job.launch().wait(), 0);
  expect_only_blamed(job, 1);
  EXPECT_THAT(job.output(), HasSubstr("reading shard 17"));
  EXPECT_THAT(job.output(), HasSubstr("load_a_batch_for_ever()"));
}

TEST(Hangs, TheMemberThatHostsTheCoordinatorIsBlamedLikeAnyOther) {
  Scenario job({.inject = "hang@rank=0,step=3", .program = worker(4)});
  const std::string port = std::to_string(reserve_port());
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
  EXPECT_THAT(job.journals().evidence(Cause::hung, 0),
              Contains(HasSubstr("it has held up 2 ranks")));
  expect_stack_in_injected_hang(job);
}

TEST(Hangs, ACycleIsTheProgramsBugAndIsNotRetried) {
  Scenario job({.restarts = 3, .flags = short_timeouts, .program = blame_worker("cycle")});
  EXPECT_EQ(job.launch().wait(), 1);
  const std::string output = job.output();
  EXPECT_THAT(output, HasSubstr("the program has a bug: 4 ranks"));
  EXPECT_THAT(output, HasSubstr("rank 0 is in all_reduce(sum) of 4 float32, operation 3 of group "
                                "tp, which rank 1 has not reached"));
  EXPECT_THAT(output, HasSubstr("rank 1 is in all_reduce(sum) of 4 float32, operation 3 of group "
                                "dp, which rank 3 has not reached"));
  expect_not_retried(job);
}

TEST(Hangs, ALateRankWhoseOtherThreadWaitsIsNoCycle) {
  Scenario job(
      {.workers = 2, .flags = short_timeouts, .program = blame_worker("late-with-thread")});
  EXPECT_EQ(job.launch().wait(), 0);
  EXPECT_THAT(job.journals().evidence(Cause::timeout, 0),
              Contains(HasSubstr("it has held up 1 rank")));
  EXPECT_THAT(job.journals().recoveries(), Not(IsEmpty()));
}

TEST(Hangs, ACycleThroughAnotherThreadIsNotRetried) {
  Scenario job(
      {.workers = 2, .flags = short_timeouts, .program = blame_worker("cycle-with-thread")});
  EXPECT_EQ(job.launch().wait(), 1);
  EXPECT_THAT(job.output(), HasSubstr("the program has a bug: 2 ranks"));
  expect_not_retried(job);
}

TEST(LongPhase, OfAnotherThreadIsNotRenewedForEver) {
  Scenario job(
      {.workers = 2, .flags = short_timeouts, .program = blame_worker("hang-behind-marks")});
  EXPECT_EQ(job.launch().wait(), 0);
  expect_only_blamed(job, 0);
}

TEST(LongPhase, OutlastsTheOperationTimeoutOfEveryRank) {
  Scenario job({.workers = 3, .flags = short_timeouts, .program = blame_worker("evaluate")});
  job.launch();
  job.await_status("the phase to show", [](const trace::Status& status) {
    return !status.members.empty() && status.members[0].phase == "evaluation";
  });
  EXPECT_EQ(job.launcher().wait(), 0);
  EXPECT_THAT(job.journals().faults(), IsEmpty());
  EXPECT_THAT(job.output(), Not(HasSubstr(phrase::warning)));
}

TEST(LongPhase, EndsAtItsLimit) {
  Scenario job({.workers = 3, .flags = short_timeouts, .program = blame_worker("overstay")});
  EXPECT_EQ(job.launch().wait(), 0);
  expect_only_blamed(job, 0);
  EXPECT_THAT(job.journals().evidence(Cause::hung, 0),
              Contains(HasSubstr("its long phase 'evaluation' is overdue")));
}

TEST(Python, MarksALongPhaseAndGivesItsOwnStack) {
#ifdef PYTHON
  Scenario job({.workers = 2,
                .flags = short_timeouts,
                .environment = {{"PYTHONPATH", PYTHON_PACKAGES}},
                .program = {PYTHON, PYTHON_WORKER}});
  EXPECT_EQ(job.launch().wait(), 0);
  expect_only_blamed(job, 1);
  EXPECT_THAT(job.output(), ContainsRegex("worker.py', line [0-9]+, in fetch_for_ever"));
  EXPECT_THAT(job.journals().scalars(), Contains("python's loss"));
#else
  GTEST_SKIP() << "the Python extension is not built; see scripts/setup test";
#endif
}

/// Ranks have 3, 2 and 2 microbatches, on two pipeline stages with unequal work.
Config uneven_job(const std::string& inject, const Words& flags = {}) {
  return {.workers = 6, .inject = inject, .flags = flags, .program = blame_worker("uneven-steps")};
}

testing::Matcher<trace::Straggled> is_straggler(Rank rank, const std::string& phase) {
  return testing::AllOf(Field(&trace::Straggled::rank, rank),
                        Field(&trace::Straggled::phase, phase));
}

TEST(Straggler, ARankThatIsThirtyPercentSlowerIsNamed) {
  Scenario job(uneven_job("slow@rank=4,step=2,by=30%", {"--spares", "1"}));
  job.launch();
  job.await_journals("a straggler", [](const Journals& now) { return !now.stragglers().empty(); });
  const trace::Status status = job.status();
  job.finish();
  EXPECT_EQ(job.launcher().wait(), 0);
  job.expect_injections_fired();
  EXPECT_THAT(job.journals().stragglers(), ElementsAre(is_straggler(4, "compute")));
  EXPECT_THAT(job.journals().strategies(), IsEmpty());
  EXPECT_THAT(job.output(), ContainsRegex("rank 4 .* straggler: [23].% slower.*in compute"));
  EXPECT_EQ(status.members.at(4).late_in, "compute");
  EXPECT_EQ(status.spares, 1);
  EXPECT_EQ(status.member_losses, 5);
}

TEST(Straggler, IsSwappedForASpareByOption) {
  Scenario job(uneven_job("slow@rank=1,step=2,point=update,by=500%",
                          {"--spares", "1", "--replace-stragglers", "on"}));
  job.launch();
  job.await_journals("the swap", [](const Journals& now) { return !now.strategies().empty(); });
  job.await_status("member 2 to leave", [](const trace::Status& now) {
    return std::ranges::count(now.members, MemberId{2}, &trace::Status::Member::member) == 0;
  });
  const trace::Status status = job.status();
  job.finish();
  EXPECT_EQ(job.launcher().wait(), 0);
  const Journals journals = job.journals();
  EXPECT_THAT(journals.stragglers(), Contains(is_straggler(1, "update")));
  EXPECT_THAT(journals.decisions(strategy::replace), Contains(Field(&trace::Decided::world, 6)));
  EXPECT_THAT(journals.recoveries(), Not(IsEmpty()));
  EXPECT_THAT(journals.faults(), IsEmpty());
  EXPECT_EQ(status.world, 6);
  EXPECT_TRUE(status.faults.empty());
}

/// The variable BLAME_STEPS sets the length of this test.
TEST(Straggler, AHealthyRunNamesNobody) {
  const char* wanted = std::getenv("BLAME_STEPS");
  const int steps = wanted != nullptr ? std::stoi(wanted) : 300;
  Scenario job(uneven_job(""));
  job.launch();
  for (int step = 100; step <= steps; step += 100) {
    await("step " + std::to_string(step), [&] { return job.status().step >= step; });
  }
  job.finish();
  EXPECT_EQ(job.launcher().wait(), 0);
  EXPECT_THAT(job.journals().stragglers(), IsEmpty());
}

}  // namespace
}  // namespace regroup::chaos
