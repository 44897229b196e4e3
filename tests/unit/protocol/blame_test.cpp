// The wait-for graph, the statistics of stragglers, and how many losses a job can take.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <random>

#include "recovery/protocol/coordinator/stragglers.hpp"
#include "recovery/protocol/coordinator/wait_graph.hpp"
#include "recovery/protocol/planner/host_loss_risk.hpp"
#include "tests/support/protocol_samples.hpp"

namespace regroup::protocol {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

MemberId id(Rank rank) { return MemberId(rank + 1); }

class WaitGraphTest : public testing::Test {
 protected:
  enum Group : std::uint8_t { tp, pp, dp };

  /// `from` has begun operation `sequence` of a group, and waits in it.
  Stall::Wait& wait(Rank from, Rank to, Group group, Duration waited = 10s,
                    std::uint64_t sequence = 1) {
    stalls.try_emplace(to);
    stalls[from].counts.push_back({{group}, sequence});
    return stalls[from].waits.emplace_back(Stall::Wait{
        {group}, sequence, std::array{"tp", "pp", "dp"}[group], "barrier", {id(to)}, waited});
  }

  WaitGraph graph(const std::set<Rank>& silent = {}) const {
    std::vector<WaitGraph::Node> nodes;
    nodes.reserve(stalls.size());
    for (const auto& [rank, stall] : stalls) {
      nodes.push_back(
          {id(rank), "rank " + std::to_string(rank), &stall, 1s, silent.contains(rank)});
    }
    return WaitGraph(nodes);
  }

  std::map<Rank, Stall> stalls;
};

TEST_F(WaitGraphTest, AChainAcrossGroupsLeadsToItsRoot) {
  wait(1, 0, tp, 8s);
  wait(5, 1, pp, 9s);
  wait(7, 5, dp, 10s);
  EXPECT_EQ(graph().latecomer(), id(0));
  EXPECT_EQ(graph().longest_wait_for(id(0)), 9s);
  EXPECT_EQ(graph().longest_wait_for(id(7)), std::nullopt);
  EXPECT_THAT(graph().cycle(), IsEmpty());
  EXPECT_EQ(graph({0}).describe_waits_for(id(0)),
            "it has held up 3 ranks for 9 s: rank 1 waits for it in barrier, operation 1 of group "
            "tp; rank 5 for rank 1 in barrier, operation 1 of group pp; rank 7 for rank 5 in "
            "barrier, operation 1 of group dp");
}

TEST_F(WaitGraphTest, ASilentMemberBehindAnotherIsNoRoot) {
  wait(2, 1, dp);
  wait(1, 3, pp);
  wait(3, 0, tp);
  EXPECT_TRUE(graph({0, 1}).is_root(id(0)));
  EXPECT_FALSE(graph({0, 1}).is_root(id(1)));
  EXPECT_TRUE(graph({1}).is_root(id(1)));
  wait(0, 1, pp);
  EXPECT_TRUE(graph({0, 1}).is_root(id(0)) && graph({0, 1}).is_root(id(1)));
}

TEST_F(WaitGraphTest, ACycleHasOnlyThoseWhoAreOnIt) {
  wait(0, 2, pp);
  wait(2, 3, tp);
  wait(3, 2, dp);
  const WaitGraph all = graph();
  const std::vector<WaitGraph::Edge> cycle = all.cycle();
  ASSERT_EQ(cycle.size(), 2U);
  EXPECT_EQ(all.describe_side(cycle[0]),
            "rank 2 is in barrier, operation 1 of group tp, which rank 3 has not reached");
  EXPECT_THAT(all.describe_side(cycle[1]),
              HasSubstr("rank 3 is in barrier, operation 1 of group dp"));
  EXPECT_EQ(all.latecomer(), std::nullopt);
  EXPECT_THAT(graph({3}).cycle(), IsEmpty());
}

TEST_F(WaitGraphTest, ACycleIsFoundBehindTheHubOfAnOperation) {
  wait(1, 0, dp);
  wait(0, 2, dp);
  wait(2, 1, tp);
  const WaitGraph all = graph();
  const std::vector<WaitGraph::Edge> cycle = all.cycle();
  ASSERT_EQ(cycle.size(), 2U);
  EXPECT_EQ(all.describe_side(cycle[1]),
            "rank 1 is in barrier, operation 1 of group dp, which rank 2 has not reached");
}

TEST_F(WaitGraphTest, TwoPathsToOneMemberAreNoCycle) {
  wait(0, 1, tp);
  wait(0, 2, dp);
  wait(1, 3, dp);
  wait(2, 3, tp);
  EXPECT_THAT(graph().cycle(), IsEmpty());
}

TEST_F(WaitGraphTest, LostDataIsNoCycle) {
  wait(0, 1, tp);
  wait(1, 0, tp);
  EXPECT_THAT(graph().cycle(), IsEmpty());
  // Rank 1 has had rank 0's part, and gone on.
  stalls[1].waits.clear();
  wait(1, 0, dp);
  EXPECT_THAT(graph().cycle(), IsEmpty());
}

TEST_F(WaitGraphTest, WorkThatNobodyIsBlockedOnIsNoCycle) {
  wait(0, 1, tp);
  wait(1, 0, dp).blocks = false;
  EXPECT_THAT(graph().cycle(), IsEmpty());
  EXPECT_EQ(graph().latecomer(), id(1));
}

TEST_F(WaitGraphTest, TakesACycleOfTwentyThousand) {
  constexpr int ranks = 20'000;
  for (Rank rank = 0; rank < ranks; ++rank) wait(rank, (rank + 1) % ranks, rank % 2 == 0 ? tp : dp);
  EXPECT_EQ(std::ssize(graph().cycle()), ranks);
}

class StragglerDetection : public testing::Test {
 protected:
  /// Each microbatch takes 10 ms, before `change`. Returns the ranks that are newly named.
  std::vector<Rank> run(int steps, const std::function<void(Rank, StepTiming&)>& change) {
    std::vector<Rank> named;
    const Mesh mesh(world, shape);
    for (const std::int64_t last = step + steps; step < last;) {
      ++step;
      for (Rank rank = 0; rank < world; ++rank) {
        const int dp = mesh.coordinates(rank).dp;
        const int share = microbatches / mesh.dp() + (dp < microbatches % mesh.dp() ? 1 : 0);
        StepTiming timing{0, step, share, {2ms + share * 10ms, 100us, 3ms, 1ms}};
        change(rank, timing);
        for (const auto& found : stragglers.add(id(rank), rank, timing, world, shape)) {
          if (found.lateness) named.push_back(static_cast<Rank>(found.member) - 1);
        }
      }
    }
    return named;
  }

  static void stretch(Duration& time, double factor) {
    time = std::chrono::duration_cast<Duration>(time * factor);
  }

  static std::function<void(Rank, StepTiming&)> slower(Rank slow, double factor) {
    return [=](Rank rank, StepTiming& timing) {
      for (Duration& time : timing.own) stretch(time, rank == slow ? factor : 1);
    };
  }

  /// From 0 to 1, the same with every standard library.
  double draw() { return static_cast<double>(random()) / std::mt19937::max(); }

  int world = 4;
  MeshShape shape;
  int microbatches = 8;
  std::int64_t step = 0;
  std::mt19937 random{7};
  Stragglers stragglers;
};

TEST_F(StragglerDetection, ThirtyPercentIsNamedOnceAndClearedWhenItEnds) {
  EXPECT_THAT(run(Stragglers::naming_score - 1, slower(2, 1.3)), IsEmpty());
  EXPECT_THAT(run(100, slower(2, 1.3)), ElementsAre(2));
  const Stragglers::Lateness lateness = stragglers.named().at(id(2));
  EXPECT_NEAR(lateness.ratio, 0.3, 1e-6);
  EXPECT_EQ(std::chrono::round<std::chrono::microseconds>(lateness.time), 7830us);
  EXPECT_EQ(lateness.phase, "compute");
  run(22, slower(2, 1));
  EXPECT_THAT(stragglers.named(), IsEmpty());
}

TEST_F(StragglerDetection, ThePhaseIsTheOneThatHasGrown) {
  run(40, [](Rank rank, StepTiming& timing) { timing.own[2] += rank == 0 ? 6ms : 0ms; });
  EXPECT_EQ(stragglers.named().at(id(0)).phase, "update");
}

TEST_F(StragglerDetection, ThirtyPercentIsFoundThroughNoise) {
  const auto noisy = [&](Rank rank, StepTiming& timing) {
    stretch(timing.own[0], (rank == 1 ? 1.3 : 1) * (0.9 + 0.2 * draw()) * (draw() < 0.05 ? 3 : 1));
  };
  EXPECT_THAT(run(100, noisy), ElementsAre(1));
}

TEST_F(StragglerDetection, NoiseNamesNobodyHoweverLoud) {
  world = 2;  // The worst case: each is the later one in half of the steps.
  EXPECT_THAT(
      run(50'000, [&](Rank, StepTiming& timing) { stretch(timing.own[0], 1 + 20 * draw()); }),
      IsEmpty());
}

TEST_F(StragglerDetection, BurstsAndSmallDifferencesNameNobody) {
  const auto bursts = [](Rank rank, StepTiming& timing) {
    stretch(timing.own[0], rank == 0 && timing.step % 40 < 25 ? 5 : 1);
  };
  EXPECT_THAT(run(400, bursts), IsEmpty());
  EXPECT_THAT(run(400, slower(1, 1.12)), IsEmpty());
  const auto hidden_by_a_device = [](Rank rank, StepTiming& timing) {
    slower(2, 1.3)(rank, timing);
    timing.waited = 1s;
  };
  EXPECT_THAT(run(400, hidden_by_a_device), IsEmpty());
}

TEST_F(StragglerDetection, AnUnevenShareIsNoLatenessAndHidesNone) {
  for (const int count : {1, 2, 5, 7, 9}) {
    microbatches = count;
    EXPECT_THAT(run(100, slower(0, 1)), IsEmpty()) << count;
  }
  EXPECT_THAT(run(100, slower(0, 1.3)), ElementsAre(0));
  EXPECT_THAT(run(100, slower(3, 1.3)), ElementsAre(3));
}

TEST_F(StragglerDetection, AHeavierStageIsNoLatenessAndHidesNone) {
  world = 8;
  shape = {.tp = 2, .pp = 2};
  const auto staged = [](double factor) {
    return [=](Rank rank, StepTiming& timing) {
      stretch(timing.own[0], rank >= 4 ? 3 : 1);
      slower(1, factor)(rank, timing);
    };
  };
  EXPECT_THAT(run(100, staged(1)), IsEmpty());
  EXPECT_THAT(run(100, staged(1.3)), ElementsAre(1));
}

TEST_F(StragglerDetection, WithoutReplicasTheRanksOfATensorGroupAreCompared) {
  shape = {.tp = 4};
  EXPECT_THAT(run(40, slower(3, 1.3)), ElementsAre(3));
}

TEST_F(StragglerDetection, AStragglerStaysNamedWhileItHasARank) {
  run(40, slower(3, 1.3));
  stragglers.adopt(test::view_of(4));
  EXPECT_EQ(stragglers.named().size(), 1U);
  stragglers.adopt(test::view_of(3));
  EXPECT_THAT(stragglers.named(), IsEmpty());
}

TEST(Tolerance, IsThatOfTheStateWithTheFewestCopies) {
  const std::vector<StateDeclaration> sharded{{"w", StateKind::sharded, "dp"}};
  const std::vector<StateDeclaration> replicated{{"w", StateKind::replicated, "dp"}};
  EXPECT_EQ(tolerance(test::view_of(4), sharded, 3), (Tolerance{2, 2}));
  EXPECT_EQ(tolerance(test::view_of(4), sharded, 1), (Tolerance{0, 0}));
  EXPECT_EQ(tolerance(test::view_of(4, {}, 4), sharded, 2), (Tolerance{1, 0}));
  EXPECT_EQ(tolerance(test::view_of(4, {}, 2), replicated, 2), (Tolerance{3, 1}));
  EXPECT_EQ(tolerance(test::view_of(4, {.tp = 2}), sharded, 3), (Tolerance{1, 1}));
}

}  // namespace
}  // namespace regroup::protocol
