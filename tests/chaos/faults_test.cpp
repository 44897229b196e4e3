// A fault at every named point, and delays that must not count as faults.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <csignal>
#include <tuple>

#include "tests/chaos/scenario.hpp"

namespace regroup::chaos {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;

/// How to make a job reach one injection point.
struct Route {
  const char* name;
  const char* where;       ///< The keys of the injection.
  const char* first = "";  ///< An earlier fault that leads the job to the point.
  Words flags = {};
  Words extra_args = {};
};

const Words three_copies{"--replicas", "3"};
const Words saving_every_third{"--checkpoint-dir", "saved", "--checkpoint-every", "3"};
constexpr const char* lose_last_rank = "kill@rank=3,step=5;";

const std::vector<Route> routes{
    {"join", "point=join"},
    {"start_up_section", "step=1,point=section"},
    {"start_up_vote", "step=1,point=voted"},
    {"start", "point=start"},
    {"first_publish", "step=1,point=publish"},
    {"first_update", "step=1,point=update"},
    {"compute", "step=5,point=compute"},
    {"collective", "step=5,point=collective"},
    {"vote", "step=5,point=vote"},
    {"voted", "step=5,point=voted"},
    {"update", "step=5,point=update"},
    {"commit", "step=5,point=commit"},
    {"publish", "step=5,point=publish"},
    {"report", "point=report", lose_last_rank, three_copies},
    {"decided", "point=decided", lose_last_rank, three_copies},
    {"donate", "point=donate", lose_last_rank, three_copies},
    {"receive", "point=receive", lose_last_rank, three_copies},
    {"repaired", "point=repaired", lose_last_rank, three_copies},
    {"checkpoint", "step=6,point=checkpoint", "", saving_every_third},
    {"load", "point=load", "", saving_every_third, {"--precision-at", "8", "--back-to", "6"}},
    {"last_publish", "step=12,point=publish"},
    {"closing_vote", "step=13,point=voted"},
    {"closing_section", "step=13,point=section"},
};

Config config_for(const std::string& kind, int victim, const std::string& route_name) {
  const Route& route = *std::find_if(routes.begin(), routes.end(),
                                     [&](const Route& r) { return r.name == route_name; });
  return {.inject = route.first + kind + "@rank=" + std::to_string(victim) + ',' + route.where,
          .flags = route.flags,
          .extra_args = route.extra_args};
}

std::vector<std::string> route_names() {
  std::vector<std::string> names;
  names.reserve(routes.size());
  for (const Route& route : routes) names.emplace_back(route.name);
  return names;
}

using Case = std::tuple<std::string, int, std::string>;

std::string name_of(const testing::TestParamInfo<Case>& info) {
  const auto& [route, victim, variant] = info.param;
  return route + "_rank" + std::to_string(victim) + '_' + variant;
}

void expect_survivors_kept_their_processes(const Scenario& job, int deaths) {
  EXPECT_GE(std::ssize(job.pids_at(job.last_step())), job.config.workers - deaths);
  EXPECT_EQ(job.restarts(), 0);
}

class Kill : public testing::TestWithParam<Case> {};

TEST_P(Kill, CostsNoStep) {
  const auto& [route, victim, transport] = GetParam();
  Scenario job(config_for("kill", victim, route));
  job.config.environment["REGROUP_TRANSPORT"] = transport;
  job.launch();
  job.expect_success();
  expect_survivors_kept_their_processes(job, occurrences(job.config.inject, "kill@"));
  EXPECT_EQ(!job.journals().decisions(strategy::roll_back).empty(), route == "load");
}

INSTANTIATE_TEST_SUITE_P(EveryPoint, Kill,
                         testing::Combine(testing::ValuesIn(route_names()), testing::Values(0, 2),
                                          testing::Values("auto", "ucx")),
                         name_of);

class CrashFreezeHangOrAbort : public testing::TestWithParam<Case> {};

TEST_P(CrashFreezeHangOrAbort, CostsNoStep) {
  const auto& [route, victim, kind] = GetParam();
  Scenario job(config_for(kind, victim, route));
  if (kind == "freeze" || kind == "hang")
    job.config.environment["REGROUP_HEARTBEAT_TIMEOUT"] = "1s";
  if (kind == "hang") job.config.environment["REGROUP_OP_TIMEOUT"] = "1s";
  job.launch();
  job.expect_success();
  expect_survivors_kept_their_processes(job, 2);
}

INSTANTIATE_TEST_SUITE_P(ChosenPoints, CrashFreezeHangOrAbort,
                         testing::Values(Case{"collective", 0, "crash"}, Case{"update", 1, "crash"},
                                         Case{"receive", 1, "crash"}, Case{"join", 1, "freeze"},
                                         Case{"collective", 0, "freeze"},
                                         Case{"voted", 2, "freeze"}, Case{"donate", 1, "freeze"},
                                         Case{"compute", 0, "hang"}, Case{"update", 1, "hang"},
                                         Case{"report", 2, "hang"},
                                         Case{"start_up_section", 1, "abort"},
                                         Case{"start", 0, "abort"}, Case{"collective", 1, "abort"},
                                         Case{"voted", 0, "abort"}, Case{"update", 2, "abort"},
                                         Case{"publish", 1, "abort"}, Case{"receive", 1, "abort"},
                                         Case{"repaired", 0, "abort"}, Case{"load", 1, "abort"},
                                         Case{"closing_section", 1, "abort"}),
                         name_of);

TEST(Faults, AFreezeIsNoticedThroughUcx) {
  Scenario job(
      {.inject = "freeze@rank=1,step=5,point=collective",
       .environment = {{"REGROUP_TRANSPORT", "ucx"}, {"REGROUP_HEARTBEAT_TIMEOUT", "1s"}}});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{4, 3}));
  EXPECT_THAT(job.journals().culprits(), Contains(Culprit{Cause::frozen, 1, 2}));
}

TEST(Faults, RankZeroDiesAgainAndAgainDownToOneRank) {
  Scenario job({.workers = 6,
                .inject = "kill@rank=0,step=2,point=voted;kill@rank=0,step=4,point=update;"
                          "kill@rank=0,step=6,point=publish;kill@rank=0,step=8,point=collective;"
                          "kill@rank=0,step=10,point=vote"});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{6, 5, 4, 3, 2, 1}));
  EXPECT_EQ(job.journals().decisions(strategy::shrink).size(), 5U);
  EXPECT_EQ(job.journals().recoveries().size(), 5U);
}

TEST(Faults, SecondAndThirdFaultsComeDuringTheRecovery) {
  Scenario job({.workers = 6,
                .inject = "kill@member=6,step=5,point=voted;kill@member=1,point=receive;"
                          "kill@member=3,generation=1,point=decided",
                .flags = {"--replicas", "4"}});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{6, 3}));
}

TEST(Faults, RedundancyIsBackBeforeTheNextCommit) {
  Scenario job({.inject = "kill@member=2,step=5;kill@member=4,generation=1,point=compute;"
                          "kill@member=3,generation=2,point=compute"});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{4, 1}));
}

TEST(Faults, AllButOneDieDuringStartUp) {
  Scenario job({.inject = "kill@member=1,point=join;kill@member=2,point=section;"
                          "kill@member=3,point=start"});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{1}));
}

TEST(Faults, TheOnlyRankToCommitTheFirstStepDies) {
  // The first vote is that of the start-up section.
  Scenario job({.workers = 2,
                .inject = "slow@rank=0,point=voted,for=1ms;abort@rank=0,point=voted;"
                          "kill@rank=1,step=1,point=commit"});
  job.launch();
  job.expect_success();
}

TEST(Faults, ARankThatSleepsThroughAVoteAndItsPeersDeathStillPassesIt) {
  Scenario job(
      {.workers = 2,
       .inject = "slow@rank=0,step=5,point=voted,for=200ms;kill@rank=1,step=5,point=commit",
       .environment = {{"REGROUP_TRANSPORT", "auto"}}});
  job.launch();
  job.expect_success();
  for (const Commit& commit : job.commits()) EXPECT_EQ(commit.generation, commit.step > 5 ? 1 : 0);
}

TEST(Faults, AllButOneDieDuringShutDown) {
  Scenario job({.inject = "kill@member=1,step=13,point=section;freeze@member=2,point=finish;"
                          "freeze@member=3,point=finish;slow@member=4,point=finish,for=1ms"});
  job.launch();
  // Kill the two frozen ranks only when the survivor is past its last section, in which it still
  // needs their state.
  job.await_output("point=finish", 3);
  job.signal_rank(1, SIGKILL);
  job.signal_rank(2, SIGKILL);
  job.expect_exit(1);  // The job cannot know what the killed ranks had left to do.
  job.expect_reference_result();
}

TEST(Faults, RanksWithNoMicrobatchTakePart) {
  Scenario job({.workers = 5,
                .inject = "kill@rank=4,step=3;kill@rank=0,step=6,point=voted",
                .program = worker(12, {"--microbatches", "2"})});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{5, 4, 3}));
}

TEST(Faults, CopiesOnAnotherHostOutliveAWholeHost) {
  Scenario job({.program = worker(0)});
  job.config.program =
      Words{"sh", "-c", R"(REGROUP_HOST_ID=h$((RANK % 2)) exec "$@")", "sh"} + job.config.program;
  job.config.inject = "kill@member=1,step=5;kill@member=3,point=report";
  job.launch();
  job.await_world(2);
  job.expect_success();
}

TEST(Faults, AnExceptionFromTheBodyIsADeath) {
  Scenario job({.extra_args = {"--throw-at", "5"}});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{4, 3}));
  EXPECT_THAT(job.journals().evidence(Cause::died, 3), ElementsAre(HasSubstr("a bad batch")));
}

TEST(Faults, HooksRunOnceAroundARecovery) {
  Scenario job({.inject = "kill@rank=1,step=5,point=vote"});
  job.launch();
  job.expect_success();
  EXPECT_EQ(occurrences(job.output(), "before recovery: "), 3);
  EXPECT_EQ(occurrences(job.output(), "after recovery: 4 to 3 ranks at step 4\n"), 3);
  EXPECT_THAT(job.journals().culprits(), ElementsAre(Culprit{Cause::died, 1, 2}));
  EXPECT_THAT(job.journals().recoveries(), ElementsAre(4));
}

TEST(Faults, TheLogNamesAFaultAndItsRecoveryOnce) {
  Scenario job({.inject = "kill@rank=1,step=5,point=vote"});
  job.launch();
  job.expect_success();
  EXPECT_EQ(occurrences(job.output(), "rank 1 (member 2) died"), 1);
  EXPECT_EQ(occurrences(job.output(), "recovered in"), 1);
}

TEST(Faults, StateWithNoCopyLeftEndsTheJobAndIsNamed) {
  Scenario job(
      {.inject = "kill@member=2,step=5;kill@member=4,point=report", .flags = no_snapshots});
  job.launch();
  job.expect_exit(1);
  EXPECT_EQ(job.last_step(), 4);
  EXPECT_EQ(job.journals().ending(), Terminated::Reason::state_lost);
  EXPECT_THAT(job.output(), HasSubstr("no copy is left of"));
  EXPECT_THAT(job.output(), HasSubstr("optimizer/master"));
}

TEST(Faults, TheDeathOfEveryRankIsNotAFreshStart) {
  Scenario job({.workers = 1, .inject = "kill@step=5", .restarts = 3, .flags = no_snapshots});
  job.launch();
  job.expect_exit(1);
  EXPECT_EQ(job.pids_at(1).size(), 1U);
}

TEST(NoFault, ALongComputePhaseEvictsNobody) {
  Scenario job({.inject = "slow@rank=1,step=5,for=2s",
                .environment = {{"REGROUP_HEARTBEAT_TIMEOUT", "1s"}}});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.commits().back().generation, 0);
}

TEST(NoFault, APauseShorterThanTheHeartbeatTimeoutEvictsNobody) {
  // Rank 2 measures the pause: it gets to its vote half a second after rank 1 has stopped.
  Scenario job({.inject = "freeze@rank=1,step=5,point=update;"
                          "slow@rank=2,step=5,point=update,for=500ms;"
                          "slow@rank=2,step=5,point=commit,for=0s"});
  job.launch();
  job.await_injections(3);
  job.signal_rank(1, SIGCONT);
  job.expect_success();
  EXPECT_EQ(job.commits().back().generation, 0);
}

TEST(Trainer, EndsOnTheSameBitsThroughKills) {
  Scenario job({.inject = "kill@rank=0,step=3,point=voted;kill@rank=1,step=6,point=collective",
                .program = trainer(8)});
  job.launch();
  job.expect_success();
  EXPECT_EQ(job.worlds(), (std::vector{4, 3, 2}));
}

}  // namespace
}  // namespace regroup::chaos
