// Tests of the rules by which digests blame a replica.

#include "recovery/job/judgement.hpp"

#include <gtest/gtest.h>

#include <array>

namespace regroup {
namespace {

using Finding = Judgement::Finding;

/// Each share has a digest of its own, whichever replica computes it.
std::vector<Runs> healthy(int count) {
  const auto digest = [&](int share) { return 100 + static_cast<std::uint64_t>(share % count); };
  std::vector<Runs> replicas;
  replicas.reserve(count);
  for (int i = 0; i < count; ++i) {
    replicas.push_back({digest(i), digest(i + 1), digest(i), digest(i + third_shift(count))});
  }
  return replicas;
}

constexpr std::array every_run{&Runs::first, &Runs::neighbour, &Runs::again, &Runs::third};

TEST(Judgement, ADepartureIsTheFirstExchangeThatTheOtherRunLacks) {
  const Exchanges right{11, 20, 31, 40};  // The odd ones were sent.
  const auto departure = [&](const Exchanges& own) {
    const Departure found = first_departure(own, right);
    return std::array{found.sent_before, found.is_sent};
  };
  using Pair = std::array<std::int64_t, 2>;
  EXPECT_EQ(departure({11, 31, 20, 40})[0], Departure{}.sent_before);
  EXPECT_EQ(departure({11, 20, 33, 42}), (Pair{1, 1}));
  EXPECT_EQ(departure({11, 22, 33, 42}), (Pair{1, 0}));
}

TEST(Judgement, OneWrongRunIsAPassingFaultOfItsReplica) {
  for (int count = 1; count <= 5; ++count) {
    EXPECT_EQ(judge(healthy(count)).finding, Finding::sound);
    for (int bad = 0; bad < count; ++bad) {
      for (const auto run : every_run) {
        std::vector<Runs> replicas = healthy(count);
        replicas[bad].*run += 1000;
        const Judgement judgement = judge(replicas);
        EXPECT_EQ(judgement.finding, Finding::passing) << count;
        EXPECT_EQ(judgement.replica, bad);
        EXPECT_EQ(judgement.right.at(bad), healthy(count)[bad].first);
      }
    }
  }
}

TEST(Judgement, AReplicaThatIsAlwaysWrongIsNamedOnlyIfAThirdCanOutvoteIt) {
  for (int count = 2; count <= 5; ++count) {
    for (int bad = 0; bad < count; ++bad) {
      for (const bool is_erratic : {false, true}) {
        std::vector<Runs> replicas = healthy(count);
        std::uint64_t error = 1000;
        for (const auto run : every_run) replicas[bad].*run += is_erratic ? error += 1000 : error;
        const Judgement judgement = judge(replicas);
        EXPECT_EQ(judgement.finding, count == 2 ? Finding::disputed : Finding::lasting);
        EXPECT_EQ(judgement.replica, count == 2 ? -1 : bad);
      }
    }
  }
}

TEST(Judgement, AProgramThatDoesNotRepeatItselfBlamesNobody) {
  for (int count = 1; count <= 5; ++count) {
    std::vector<Runs> random = healthy(count);
    std::uint64_t next = 0;
    for (Runs& runs : random) {
      for (const auto run : every_run) runs.*run = ++next;
    }
    EXPECT_EQ(judge(random).finding, Finding::unrepeatable);
    EXPECT_EQ(judge(random).replica, -1);
  }
  const std::vector<Runs> by_rank{{1, 1, 1, 1}, {2, 2, 2, 2}, {3, 3, 3, 3}};
  EXPECT_TRUE(ignores_shares(by_rank));
  EXPECT_EQ(judge(by_rank).finding, Finding::unrepeatable);
}

TEST(Judgement, ReplaysThatAreUnlikeEveryRealPassAreComparedWithEachOther) {
  std::vector<Runs> replicas = healthy(3);
  for (Runs& runs : replicas) runs.first += 1000;
  EXPECT_EQ(judge(replicas).finding, Finding::unlike);
  replicas[1].again += 1;  // One wrong replay does not make a bad device.
  EXPECT_EQ(judge(replicas).finding, Finding::unlike);
  replicas[1].neighbour += 1;
  EXPECT_EQ(judge(replicas).finding, Finding::lasting);
}

}  // namespace
}  // namespace regroup
