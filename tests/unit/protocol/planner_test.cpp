// The pure functions: placement, rank assignment, the inventory, the planner, deltas and vertex
// covers.

#include "recovery/protocol/planner/planner.hpp"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <set>

#include "recovery/protocol/coordinator/link_checker.hpp"
#include "recovery/protocol/planner/inventory.hpp"
#include "recovery/protocol/planner/rank_assignment.hpp"
#include "tests/support/protocol_samples.hpp"

namespace regroup::protocol {
namespace {

using test::reports_of;
using test::view_of;

std::vector<Rank> all_ranks(int world) {
  std::vector<Rank> ranks(world);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

TEST(Ranges, ShardsTileTheArrayOnGranules) {
  for (const std::uint64_t count : {0, 1, 7, 64, 1001}) {
    for (int shards = 1; shards <= 9; ++shards) {
      std::uint64_t next = 0;
      for (int i = 0; i < shards; ++i) {
        const Range shard = shard_range(count, 8, shards, i);
        EXPECT_EQ(shard.begin, next);
        EXPECT_TRUE(shard.end % 8 == 0 || shard.end == count);
        next = shard.end;
      }
      EXPECT_EQ(next, count);
    }
  }
}

TEST(Ranges, SubtractionLeavesTheGaps) {
  EXPECT_EQ(subtract({10, 50}, {{40, 60}, {0, 12}, {20, 30}, {22, 25}}),
            (std::vector<Range>{{12, 20}, {30, 40}}));
  EXPECT_TRUE(subtract({10, 50}, {{0, 30}, {30, 50}}).empty());
}

TEST(Placement, CopiesAreOnOtherRanksAndSpanHosts) {
  for (int world = 2; world <= 13; ++world) {
    for (int per_host = 1; per_host < world; ++per_host) {
      for (const int replicas : {2, 3}) {
        const View view = view_of(world, {}, per_host);
        const Placement placement(view, all_ranks(world), replicas);
        for (Rank owner = 0; owner < world; ++owner) {
          const auto holders = placement.holders(owner);
          std::set<std::string> hosts;
          for (const Rank holder : holders) hosts.insert(view.peer(holder).host);
          ASSERT_EQ(holders.front(), owner);
          ASSERT_EQ(std::ssize(std::set(holders.begin(), holders.end())),
                    std::min(replicas, world));
          ASSERT_GT(hosts.size(), 1U) << world << " ranks, " << per_host << " a host";
        }
      }
    }
  }
}

TEST(Placement, EvenHostsShareTheLoadEvenly) {
  const Placement placement(view_of(12, {}, 4), all_ranks(12), 3);
  for (Rank rank = 0; rank < 12; ++rank) EXPECT_EQ(placement.held_by(rank).size(), 3U);
}

std::vector<Candidate> survivors_of(const Mesh& mesh, const std::set<Rank>& dead) {
  std::vector<Candidate> candidates;
  for (Rank rank = 0; rank < mesh.world(); ++rank) {
    if (!dead.contains(rank)) candidates.push_back({model_coords_of(mesh, rank), rank});
  }
  return candidates;
}

TEST(RankAssignment, ASpareTakesTheVacantRankAndNobodyMoves) {
  std::vector<Candidate> candidates = survivors_of(Mesh(4, {.tp = 2}), {1});
  candidates.emplace_back();
  EXPECT_EQ(assign_ranks({.tp = 2}, 4, candidates, 1, 4, 4), (std::vector{0, 3, 1, 2}));
}

TEST(RankAssignment, SurvivorsOfBrokenReplicasCombine) {
  const std::vector<Candidate> candidates = survivors_of(Mesh(6, {.tp = 2}), {0, 3});
  std::vector<Rank> former;
  for (const int index : assign_ranks({.tp = 2}, 6, candidates, 1, 6, 6))
    former.push_back(candidates[index].rank);
  EXPECT_EQ(former, (std::vector{4, 5, 2, 1}));
}

/// `hosts` has a letter for each candidate's host: first the survivors, and then spares that have
/// built no model. Returns the host of each rank.
std::string assigned_hosts(const MeshShape& shape, int world, const std::set<Rank>& dead,
                           std::string_view hosts) {
  std::vector<Candidate> candidates = survivors_of(Mesh(world, shape), dead);
  for (Candidate& survivor : candidates) survivor.initial_rank = survivor.rank;
  candidates.resize(hosts.size());
  for (std::size_t i = 0; i < hosts.size(); ++i) candidates[i].host = hosts.substr(i, 1);
  std::string assigned;
  for (const int index : assign_ranks(shape, world, candidates, 1, world, world))
    assigned += hosts[index];
  return assigned;
}

TEST(RankAssignment, SparesComeHostByHost) {
  EXPECT_EQ(assigned_hosts({}, 4, {2, 3}, "aacdd"), "aadd");
}

TEST(RankAssignment, ATensorGroupStaysOnOneHostIfItCan) {
  EXPECT_EQ(assigned_hosts({.tp = 2}, 4, {3}, "aabcccb"),
            "aabb");                                              // The spare beside the survivor.
  EXPECT_EQ(assigned_hosts({.tp = 2}, 4, {3}, "aabcc"), "aacc");  // A whole new group.
  EXPECT_EQ(assigned_hosts({.tp = 2}, 4, {3}, "aabc"), "aabc");   // No other choice.
  // Survivors of broken replicas. Each host has one for either tensor slice.
  const std::string shrunk = assigned_hosts({.tp = 2}, 8, {1, 2, 4, 7}, "abab");
  EXPECT_TRUE(shrunk == "aabb" || shrunk == "bbaa") << shrunk;
}

TEST(RankAssignment, AGroupThatWasLaunchedAcrossHostsIsLeftAlone) {
  EXPECT_EQ(assigned_hosts({.tp = 2}, 4, {}, "abbacc"), "abba");
}

TEST(RankAssignment, NoWorldLacksModelCoordinatesOrIsBelowTheMinimum) {
  EXPECT_TRUE(
      assign_ranks({.tp = 2}, 4, survivors_of(Mesh(4, {.tp = 2}), {0, 2}), 1, 4, 4).empty());
  EXPECT_TRUE(assign_ranks({}, 4, survivors_of(Mesh(4), {0}), 4, 4, 4).empty());
}

/// A job after step 10.
struct Job {
  explicit Job(int world, const MeshShape& shape = {}, int replicas = 2)
      : policy(test::policy_for(world)),
        view(view_of(world, shape)),
        reports(reports_of(view, 10, replicas)) {
    policy.replicas = replicas;
  }

  auto plan_without(const std::set<Rank>& dead, Cause cause = Cause::died) const {
    std::vector<Survivor> survivors = spares;
    for (Rank rank = 0; rank < view.world(); ++rank) {
      if (dead.contains(rank)) continue;
      survivors.push_back(
          {&view.peer(rank), rank, &reports[rank], reports[rank].declaration.model_coords});
    }
    return plan({.policy = policy,
                 .view = view,
                 .shape = view.shape,
                 .survivors = survivors,
                 .fault = {cause},
                 .has_stepped = true});
  }

  Decision decide_without(const std::set<Rank>& dead, Cause cause = Cause::died) const {
    return std::get<Plan>(plan_without(dead, cause)).decision;
  }

  const Report& report_of(const Peer& peer) const {
    return reports.at(static_cast<int>(peer.member) - 1);
  }

  Policy policy;
  View view;
  std::vector<Report> reports;
  std::vector<Survivor> spares;
};

std::vector<Range> ranges_of(const Report& report) {
  std::vector<Range> ranges;
  ranges.reserve(report.holdings.size());
  for (const Holding& holding : report.holdings) ranges.push_back(holding.range);
  return ranges;
}

void expect_exact_repair(const Job& job, const Decision& decision) {
  const View& view = decision.view;
  std::vector<std::vector<Range>> held;
  held.reserve(view.participants());
  for (int i = 0; i < view.participants(); ++i)
    held.push_back(ranges_of(job.report_of(view.peer(i))));
  std::vector<std::vector<Range>> after = held;
  for (const Transfer& transfer : decision.transfers) {
    EXPECT_TRUE(subtract(transfer.range, held[transfer.from]).empty()) << "the donor lacks it";
    EXPECT_EQ(subtract(transfer.range, after[transfer.to]), std::vector{transfer.range})
        << "the receiver has it";
    EXPECT_EQ(job.report_of(view.peer(transfer.from)).declaration.model_coords,
              job.report_of(view.peer(transfer.to)).declaration.model_coords);
    after[transfer.to].push_back(transfer.range);
  }
  const std::vector<Report> wanted = reports_of(view, 10);
  for (Rank rank = 0; rank < view.world(); ++rank) {
    for (const Range range : ranges_of(wanted[rank]))
      EXPECT_TRUE(subtract(range, after[rank]).empty());
  }
}

TEST(Planner, AShrinkMovesWhatIsMissingAndNoMore) {
  for (const MeshShape& shape : {MeshShape{}, MeshShape{.tp = 2}, MeshShape{.tp = 2, .pp = 2}}) {
    for (int dp = 2; dp <= 7; ++dp) {
      const int copy = shape.tp * shape.pp;
      const Job job(dp * copy, shape);
      for (Rank dead = 0; dead < job.view.world(); ++dead) {
        const Decision decision = job.decide_without({dead});
        ASSERT_EQ(decision.view.world(), (dp - 1) * copy);
        ASSERT_EQ(std::ssize(decision.view.donors), copy - 1);
        expect_exact_repair(job, decision);
      }
    }
  }
}

TEST(Planner, AHoleIsFilledInPlace) {
  Job job(4);
  const Range shard = job.reports[1].holdings[0].range;
  job.reports[1].holdings[0].range.end = shard.begin + 10;
  job.reports[1].holdings.push_back({0, no_stable_id, {shard.begin + 20, shard.end}});
  const Decision decision = job.decide_without({}, Cause::memory);
  ASSERT_EQ(decision.transfers.size(), 1U);
  expect_exact_repair(job, decision);
}

TEST(Planner, OneCommitRollsAllForwardButVotesAloneDoNot) {
  Job job(4);
  for (Report& report : job.reports) report.progress = Progress{{10}, Position{11}};
  EXPECT_EQ(job.decide_without({0}).position.step, 10);
  job.reports[2].progress = Progress{{11}};
  EXPECT_EQ(job.decide_without({0}).position.step, 11);
  EXPECT_FALSE(job.decide_without({0}).reload);
  EXPECT_EQ(job.decide_without({2}).position.step, 10);
}

TEST(Planner, LostStateIsNamedOrReloaded) {
  Job job(4);
  EXPECT_TRUE(job.decide_without({0, 2}).reload);
  job.policy.checkpoint_memory = 0;
  EXPECT_NE(std::get<End>(job.plan_without({0, 2})).message.find("'w0' [0, 300), 'w0' [600, 900)"),
            std::string::npos);
  job.policy.checkpoint_dir = "saved";
  EXPECT_TRUE(job.decide_without({0, 2}).reload);
}

TEST(Planner, AForbiddenStrategyEndsInAnEmergencyCheckpoint) {
  Job job(4);
  job.policy.strategies = Strategies::parse("retry");
  EXPECT_EQ(job.decide_without({}, Cause::link).action, Decision::Action::resume);
  const Decision decision = job.decide_without({3});
  EXPECT_EQ(decision.action, Decision::Action::emergency_checkpoint);
  EXPECT_EQ(succession(decision.view).size(), 3U);
}

TEST(Planner, AColdSpareIsInvitedOnce) {
  Job job(4);
  const Peer spare{MemberId{9}};
  job.spares = {{&spare}};
  EXPECT_EQ(std::get<Invitations>(job.plan_without({2})).offers.at(0).second.rank, 2);
  job.spares[0].invited = true;
  EXPECT_TRUE(std::get<Invitations>(job.plan_without({2})).offers.empty());
}

TEST(Inventory, StaleCopiesDoNotCount) {
  const View view = view_of(2);
  std::vector<Report> reports = reports_of(view, 10, 1);
  const std::vector<const Report*> both{&reports[0], &reports[1]};
  EXPECT_EQ(Inventory(view, both, {10}, 1).lost(), "");
  reports[1].progress = Progress{{9}};
  EXPECT_EQ(Inventory(view, both, {10}, 1).lost(), "'w0' [600, 1200)");
}

TEST(Inventory, LetsANewIdInheritFromOneThatIsAsNew) {
  View view = view_of(2);
  for (auto& rank : view.ranks) rank.stable_id.since = {10};
  std::vector<Report> reports = test::reports_of(view, 10);
  for (Report& report : reports) {
    report.declaration.states = {{"own", StateKind::per_rank, "world", DataType::int32, 5}};
    report.declaration.states[0].inherited = true;
    report.holdings.clear();
  }
  reports[0].holdings = {{0, view.ranks[0].stable_id.number, {0, 5}}};
  const std::array<const Report*, 2> both{reports.data(), &reports[1]};
  const std::vector<Transfer> transfers = Inventory(view, both, {10}, 1).transfers();
  ASSERT_EQ(transfers.size(), 1U);
  EXPECT_EQ(std::pair(transfers[0].from, transfers[0].to), std::pair(0, 1));
}

TEST(Planner, MakesNoIdYoungerThanTheCheckpointThatItGoesBackTo) {
  Job job(4);
  job.view.ranks[0].stable_id.since = {9};
  job.reports[1].roll_back_to = 5;
  const Decision decision = job.decide_without({});
  ASSERT_TRUE(decision.reload);
  EXPECT_EQ(decision.view.ranks[0].stable_id.since, Position{});
}

TEST(Delta, RebuildsAnyView) {
  std::mt19937 random(1);
  const View base = view_of(20);
  for (int round = 0; round < 200; ++round) {
    View view = view_of(24);
    view.generation = 1;
    for (int i = 0; i < round % 7; ++i)
      std::swap(view.ranks[random() % 24], view.ranks[random() % 24]);
    view.ranks[random() % 24].stable_id.since = {3};
    view.donors.push_back(view.ranks.back().peer);
    view.ranks.resize(1 + random() % 23);
    ASSERT_EQ(apply_delta(&base, delta_between(&base, view)), view);
    ASSERT_EQ(apply_delta(nullptr, delta_between(nullptr, view)), view);
  }
}

TEST(Delta, IsSmallAndFitsOnlyItsBase) {
  const Job job(512, {.tp = 4, .pp = 2});
  const View view = job.decide_without({77}).view;
  ViewDelta delta = delta_between(&job.view, view);
  EXPECT_LE(delta.runs.size(), 8U);
  EXPECT_TRUE(delta.fresh.empty());
  EXPECT_FALSE(apply_delta(&view, delta));
  EXPECT_FALSE(apply_delta(nullptr, delta));
  delta.runs.back().count += 512;
  EXPECT_FALSE(apply_delta(&job.view, delta));
}

std::set<int> cover_of(const std::vector<std::pair<int, int>>& pairs) {
  std::set<Link> links;
  for (const auto& [a, b] : pairs) links.emplace(MemberId(a), MemberId(b));
  std::set<int> chosen;
  for (const MemberId id : vertex_cover(links)) chosen.insert(static_cast<int>(id));
  return chosen;
}

TEST(VertexCover, TakesTheFewest) {
  EXPECT_EQ(cover_of({{1, 2}}), std::set{2});
  EXPECT_EQ(cover_of({{1, 2}, {1, 3}, {1, 4}}), std::set{1});
  EXPECT_EQ(cover_of({{1, 3}, {1, 4}, {1, 5}, {2, 3}, {2, 4}, {2, 5}}), (std::set{1, 2}));
  // The member with the most broken links is not among the fewest.
  EXPECT_EQ(cover_of({{2, 9}, {3, 9}, {4, 9}, {2, 5}, {3, 6}, {4, 7}}).size(), 3U);
}

}  // namespace
}  // namespace regroup::protocol
