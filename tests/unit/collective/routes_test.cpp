// The routes that bytes take besides a direct exchange: stars, forwarded broadcasts and the slot
// pool.

#include <gtest/gtest.h>

#include <array>
#include <fstream>
#include <latch>
#include <list>

#include "tests/unit/collective/cluster.hpp"
#include "tests/unit/collective/trial.hpp"

namespace regroup::test {
namespace {

/// How many bytes each member sends over the network in `trial`. A barrier comes first, because a
/// channel's first operation never uses the star.
std::vector<std::uint64_t> bytes_sent(Cluster& cluster, const Trial& trial) {
  std::vector<std::uint64_t> sent(cluster.size());
  cluster.run([&](Member& member, Rank rank) {
    member.world.barrier();
    const std::uint64_t before = member.comm.network_bytes();
    expect_correct(trial, member.world);
    sent[rank] = member.comm.network_bytes() - before;
  });
  return sent;
}

TEST(Routes, SmallAllReducesGoThroughAHubAndLargeBroadcastsArePassedOn) {
  using Sent = std::vector<std::uint64_t>;
  Cluster cluster(Wiring::ucx, 4);
  EXPECT_EQ(bytes_sent(cluster, {.size = 4, .count = 25}), (Sent{300, 100, 100, 100}));
  Trial broadcast{.pattern = Pattern::broadcast, .size = 4, .count = 150'000, .root = 1};
  EXPECT_EQ(bytes_sent(cluster, broadcast), (Sent{0, 1'200'000, 600'000, 0}));
  broadcast.count = 1'250'000;  // More rounds than an inbox holds.
  EXPECT_EQ(bytes_sent(cluster, broadcast), (Sent{0, 5'000'000, 5'000'000, 5'000'000}));
}

TEST(Routes, EveryRankSeesAMismatchWhoeverTakesTheStar) {
  constexpr std::size_t large = 100'000;

  for (const Rank odd : {0, 2}) {
    for (const auto& [usual, other] : {std::array<std::size_t, 2>{3, 5}, {3, large}, {large, 3}}) {
      Cluster cluster(Wiring::ucx, 4);
      cluster.run([&, usual = usual, other = other](Member& member, Rank rank) {
        std::vector<float> values(rank == odd ? other : usual, 1);
        member.world.barrier();
        const std::string message =
            ending_of(Terminated::Reason::mismatch, [&] { member.world.all_reduce(values); });
        EXPECT_SAYS(message, "rank " + std::to_string(odd) + " called all_reduce(sum) of " +
                                 std::to_string(other) + " ");
        EXPECT_SAYS(message, "all_reduce(sum) of " + std::to_string(usual) + " ");
        EXPECT_EQ(values, std::vector<float>(values.size(), 1));
      });
    }
  }
}

TEST(Routes, RanksThatDisagreeOnTheHubSeeAMismatch) {
  Cluster cluster(Wiring::ucx, 4);
  cluster.run([](Member& member, Rank rank) {
    const Group group =
        member.comm.group(rank == 1 ? std::vector{1, 0, 2, 3} : std::vector{0, 1, 2, 3});
    EXPECT_SAYS(ending_of(Terminated::Reason::mismatch, [&] { group.barrier(); }),
                "disagree on the members of group");
  });
}

std::size_t shared_mebibytes() {
  std::ifstream status("/proc/self/status");
  std::size_t kibibytes = 0;
  for (std::string word; status >> word;) {
    if (word == "RssShmem:") status >> kibibytes;
  }
  return kibibytes >> 10;
}

TEST(Pool, GroupsThatTakeTurnsShareTheirSlots) {
  Cluster cluster(Wiring::shared_memory, 2);
  const std::size_t before = shared_mebibytes();
  cluster.run([](Member& member, Rank) {
    std::vector<float> values(1 << 17);
    for (int i = 0; i < 40; ++i) member.comm.group({0, 1}).all_reduce(values);
  });
  // With slots for each group, a member would use 20 MiB, counted twice as both members map them.
  EXPECT_LT(shared_mebibytes() - before, 16U);
}

TEST(Pool, ChannelsUseTheirOutboxesOnceThePoolIsExhausted) {
  Cluster cluster(Wiring::shared_memory, 2);
  std::array<std::vector<Group>, 2> groups;
  cluster.run([&](Member& member, Rank rank) {
    for (int i = 0; i < 24; ++i) groups.at(rank).emplace_back(member.comm.group({0, 1})).barrier();
  });
  std::list<Part> parts;
  std::vector<Work> works;
  for (const Rank rank : {0, 1}) {
    for (const Group& group : groups.at(rank)) {
      const auto seed = static_cast<std::uint64_t>(group.index());
      Batch batch = group.batch();
      parts.emplace_back(Trial{.size = 2, .count = 5'000, .seed = seed}, rank).add_to(batch);
      works.push_back(batch.start());
    }
  }
  for (Work& work : works) work.wait();
  for (const Part& part : parts) EXPECT_TRUE(part.correct());
}

TEST(Pool, ASlotReadAfterItsOwnerHasLeftTheGenerationIsAFault) {
  std::latch moved_on(1);
  Cluster cluster(Wiring::shared_memory, 2, [&](CommContext::Settings& settings, int index) {
    if (index == 1)
      settings.failpoint = [&](std::string_view, std::string_view) { moved_on.wait(); };
  });
  cluster.run([&](Member& member, Rank rank) {
    std::vector<float> values(10'000);
    if (rank == 1) {
      const Fault fault = fault_of([&] { member.world.broadcast(values, 0); });
      EXPECT_EQ(fault.evidence, "it has left this generation");
      return;
    }
    member.world.broadcast(values, 0);
    cluster.install(0, cluster.next_roster());
    moved_on.count_down();
  });
}

}  // namespace
}  // namespace regroup::test
