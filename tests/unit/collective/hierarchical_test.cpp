// Collectives on several simulated machines, some of which have more than one rank.

#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <random>

#include "tests/unit/collective/cluster.hpp"
#include "tests/unit/collective/trial.hpp"

namespace regroup::test {
namespace {

constexpr std::array hierarchical_patterns{Pattern::all_reduce,     Pattern::broadcast,
                                           Pattern::all_gather,     Pattern::uneven_all_gather,
                                           Pattern::reduce_scatter, Pattern::uneven_reduce_scatter};

/// A cluster in which rank i is on the machine named by letter i of `machines`.
Cluster placed(const std::string& machines) {
  return {Wiring::mixed, static_cast<int>(machines.size()),
          [machines](CommContext::Settings& settings, int index) {
            settings.machine = machines[index];
          }};
}

Trial trial_of(Pattern pattern, int size, std::size_t bytes, DataType type) {
  const std::size_t blocks = pattern <= Pattern::broadcast ? 1 : size;
  return {.pattern = pattern, .size = size, .count = bytes / blocks / size_of(type), .type = type};
}

class Placements : public testing::TestWithParam<const char*> {};

TEST_P(Placements, GiveTheBitsOfASerialReductionInRankOrder) {
  constexpr std::array types{DataType::float32, DataType::int64, DataType::float64, DataType::int8,
                             DataType::bfloat16};
  Cluster cluster = placed(GetParam());
  cluster.run([&](Member& member, Rank) {
    std::mt19937_64 random(std::hash<std::string_view>()(GetParam()));
    for (std::size_t i = 0; i < hierarchical_patterns.size() * types.size(); ++i) {
      const std::size_t bytes =
          (i < hierarchical_patterns.size() ? 1'200'000 : 270'000) + random() % 100'000;
      Trial trial = trial_of(hierarchical_patterns[i % hierarchical_patterns.size()],
                             cluster.size(), bytes, types[i % types.size()]);
      trial.op = static_cast<ReduceOp>(random() % 5);
      trial.root = static_cast<Rank>(random() % trial.size);
      trial.in_place = random() % 2 == 0;
      trial.seed = random();
      expect_correct(trial, member.world);
    }
  });
}

TEST_P(Placements, MatchTheReferenceForEveryPatternOnBothSidesOfTheTreesLimit) {
  Cluster cluster = placed(GetParam());
  cluster.run([&](Member& member, Rank) {
    std::mt19937_64 random(std::hash<std::string_view>()(GetParam()));
    for (int i = 0; i < 8 * pattern_count; ++i) {
      constexpr std::array<std::size_t, 4> counts{0, 3, 1500, 30'000};
      expect_correct({.pattern = static_cast<Pattern>(i % pattern_count),
                      .size = cluster.size(),
                      .count = counts[i % counts.size()],
                      .type = static_cast<DataType>(random() % 8),
                      .op = static_cast<ReduceOp>(random() % 5),
                      .root = static_cast<Rank>(random() % cluster.size()),
                      .in_place = random() % 2 == 0,
                      .seed = random()},
                     member.world);
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Of, Placements,
                         testing::Values("aabb", "abbb", "aaabbcc", "abcaba", "abcdefghijkl"),
                         [](const auto& each) { return each.param; });

TEST(Hierarchical, AveragesAsADirectExchangeDoes) {
  Cluster cluster = placed("aab");
  cluster.run([](Member& member, Rank) {
    for (int type = 0; type < 8; ++type) {
      Trial trial = trial_of(Pattern::all_reduce, 3, 300'000, static_cast<DataType>(type));
      trial.op = ReduceOp::avg;
      expect_correct(trial, member.world);
    }
  });
}

TEST(Hierarchical, SendsEachByteBetweenTwoMachinesOnce) {
  constexpr std::size_t bytes = 6 * 65'536;
  Cluster cluster = placed("aabbcc");
  const auto traffic = [&](Pattern pattern) {
    std::atomic<std::uint64_t> total = 0;
    cluster.run([&](Member& member, Rank) {
      const std::uint64_t before = member.comm.network_bytes();
      expect_correct(trial_of(pattern, 6, bytes, DataType::float32), member.world);
      total += member.comm.network_bytes() - before;
    });
    return total.load();
  };
  EXPECT_EQ(traffic(Pattern::broadcast), 2 * bytes);
  EXPECT_EQ(traffic(Pattern::all_gather), 2 * bytes);
  EXPECT_EQ(traffic(Pattern::all_reduce), 4 * bytes);      // There, and back.
  EXPECT_EQ(traffic(Pattern::reduce_scatter), 3 * bytes);  // Back as far as the owners.
}

TEST(Tree, TakesTwoMessagesForEachFurtherMachineAtItsFirstUse) {
  Cluster cluster = placed("aabbccddeeffgghhiijjkk");
  std::atomic<std::uint64_t> total = 0;
  cluster.run([&](Member& member, Rank rank) {
    std::array<std::int64_t, 1> value{rank};
    member.world.all_reduce(value, ReduceOp::max);
    EXPECT_EQ(value[0], 21);
    EXPECT_EQ(member.comm.network_bytes() == 0, rank % 2 == 1);
    total += member.comm.network_bytes();
  });
  EXPECT_EQ(total, 2 * 10 * sizeof(std::int64_t));
}

TEST(Tree, ShowsAMismatchToEveryRank) {
  Cluster cluster = placed("aabbccddeeffgghhiijj");
  cluster.run([](Member& member, Rank rank) {
    std::vector<float> values(rank == 3 ? 10 : 100'000, 1);
    EXPECT_SAYS(ending_of(Terminated::Reason::mismatch, [&] { member.world.all_reduce(values); }),
                "rank 3 called all_reduce(sum) of 10 float32");
    EXPECT_EQ(values, std::vector<float>(values.size(), 1));
  });
}

TEST(Hierarchical, DropsMessagesFromAnotherJobsMachine) {
  Cluster cluster(Wiring::mixed, 2,
                  [](CommContext::Settings& settings, int index) { settings.job = index; });
  std::array<std::array<int, 1>, 2> values{{{1}, {2}}};
  std::array<Work, 2> works{cluster[0].world.batch().broadcast(values[0], 1).start(),
                            cluster[1].world.batch().broadcast(values[1], 1).start()};
  EXPECT_TRUE(eventually([&] { return cluster[0].comm.dropped_messages() == 1; }));
  EXPECT_FALSE(works[0].done());
  EXPECT_EQ(values[0][0], 1);
}

}  // namespace
}  // namespace regroup::test
