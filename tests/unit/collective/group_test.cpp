// Group handles, and the caller's mistakes. None of this depends on the transport.

#include <gtest/gtest.h>

#include <array>

#include "tests/unit/collective/cluster.hpp"

namespace regroup::test {
namespace {

using Ranks = std::vector<Rank>;
using Sizes = std::vector<std::size_t>;

#define EXPECT_REFUSED(call, part) EXPECT_SAYS(misuse_of([&] { call; }), part)

/// The world ranks of a group, as its members report them.
Ranks gather_world_ranks(const Group& group, Rank world_rank) {
  Ranks ranks(group.size());
  group.all_gather({&world_rank, 1}, ranks);
  return ranks;
}

TEST(Groups, HandlesFollowTheRosterThroughAShrinkAndAGrowth) {
  Cluster cluster(Wiring::shared_memory, 4);
  std::vector<Group> lists;
  lists.reserve(5);
  for (Rank rank = 0; rank < 4; ++rank) lists.push_back(cluster[rank].comm.group({3, 0, 2}));
  const auto expect_list = [&](const Ranks& expected) {
    cluster.run([&](Member& member, Rank rank) {
      EXPECT_EQ(member.world.rank(), rank);
      EXPECT_EQ(gather_world_ranks(member.world, rank), member.world.ranks());
      EXPECT_EQ(lists[rank].index(), lists[0].index());
      EXPECT_EQ(lists[rank].ranks(), expected);
      EXPECT_EQ(lists[rank].source_rank(), expected[0]);
      if (rank != 1) {
        EXPECT_EQ(gather_world_ranks(lists[rank], rank), expected);
        return;
      }
      EXPECT_FALSE(lists[rank].is_member());
      EXPECT_EQ(lists[rank].rank(), -1);
      EXPECT_REFUSED(lists[rank].barrier(), "not in group [3,0,2]");
    });
  };
  expect_list({3, 0, 2});

  cluster.raise(Cause::died, "killed");
  cluster.remove(0);
  lists.erase(lists.begin());
  cluster.recover();
  expect_list({0, 2});

  cluster.add();
  lists.push_back(cluster[3].comm.group({3, 0, 2}));
  cluster.recover();
  expect_list({3, 0, 2});
}

TEST(Groups, TheMeshCanChangeUntilAGroupThatItMovesHasBeenUsed) {
  Cluster cluster(Wiring::shared_memory, 4);
  cluster.run([](Member& member, Rank rank) {
    const Group dp = member.comm.group(GroupRule::parse("dp"));
    EXPECT_EQ(dp.size(), 4);
    member.world.barrier();
    member.comm.set_mesh(Mesh(4, {.tp = 2}));
    member.world.barrier();
    EXPECT_EQ(gather_world_ranks(dp, rank), (Ranks{rank % 2, rank % 2 + 2}));
    EXPECT_EQ(member.comm.group(GroupRule::parse("dp")).index(), dp.index());

    EXPECT_REFUSED(member.comm.set_mesh(Mesh(4)), "change group dp");
    EXPECT_REFUSED(member.comm.set_mesh(Mesh(2)), "world of 4");
    EXPECT_EQ(gather_world_ranks(dp, rank).size(), 2U);
  });
}

TEST(Groups, ADonorIsOnlyInTheRepairGroup) {
  Cluster cluster(Wiring::shared_memory, 3);
  Roster roster = cluster.next_roster();
  roster.mesh = Mesh(2);
  cluster.install(roster);
  cluster.run([](Member& member, Rank rank) {
    EXPECT_EQ(gather_world_ranks(member.comm.group(InternalGroup::repair), rank), (Ranks{0, 1, 2}));
    for (const Group& group :
         {member.world, member.comm.group(InternalGroup::vote),
          member.comm.group(InternalGroup::state), member.comm.group({0, 1, 2})}) {
      EXPECT_EQ(group.is_member(), rank < 2);
      if (rank < 2) {
        EXPECT_EQ(gather_world_ranks(group, rank), (Ranks{0, 1}));
      }
    }
  });
}

TEST(Groups, AHundredWorkAtOnce) {
  Cluster cluster(Wiring::shared_memory, 3);
  cluster.run([](Member& member, Rank rank) {
    std::array<std::int32_t, 100> values{};
    std::vector<Work> works;
    for (int i = 0; i < 100; ++i) {
      values.at(i) = i * rank;
      works.push_back(member.comm.group({0, 1, 2}).batch().all_reduce({&values.at(i), 1}).start());
    }
    for (int i = 0; i < 100; ++i) {
      works[i].wait();
      EXPECT_EQ(values.at(i), 3 * i);
    }
  });
}

TEST(Groups, AFaultHoldsFromQuiesceUntilInstallEvenAlone) {
  Cluster cluster(Wiring::shared_memory, 1);
  Member& member = cluster[0];
  cluster.raise(Cause::died, "killed");
  EXPECT_EQ(fault_of([&] { member.world.barrier(); }).evidence, "killed");
  member.comm.quiesce();
  member.latch.open(1);
  EXPECT_EQ(fault_of([&] { member.world.batch().barrier().run(); }).evidence, "killed");
  cluster.recover();
  member.world.barrier();

  member.latch.end(Terminated(Terminated::Reason::evicted, "too slow"));
  EXPECT_EQ(ending_of(Terminated::Reason::evicted, [&] { member.world.barrier(); }), "too slow");
}

TEST(Groups, DroppingFinishedWorkIsNoFault) {
  Cluster cluster(Wiring::shared_memory, 1);
  {
    const Work work = cluster[0].world.batch().barrier().start();
    EXPECT_TRUE(eventually([&] { return work.done(); }));
  }
  EXPECT_TRUE(cluster[0].world.batch().start().done());
  EXPECT_FALSE(cluster[0].latch.tripped());
}

TEST(Groups, AnAddressThatCannotBeUsedIsNamed) {
  Cluster cluster(Wiring::shared_memory, 2);
  const std::string whole = cluster[1].comm.address();
  for (const std::string& address : {std::string(), whole.substr(0, whole.size() - 1), whole + "0",
                                     "zz" + whole, std::string(100'000, ';')}) {
    Roster roster = cluster.next_roster();
    roster.entries[1].address = address;
    cluster.install(0, roster);
    EXPECT_EQ(fault_of([&] { cluster[0].world.barrier(); }).evidence, "its address is malformed");
  }

  Cluster apart(Wiring::shared_memory, 2, [](CommContext::Settings& settings, int index) {
    settings.machine = std::to_string(index);
  });
  EXPECT_SAYS(ending_of(Terminated::Reason::failed, [&] { apart[0].world.barrier(); }),
              "rank 1 can only be reached through UCX");
}

TEST(Misuse, BeforeTheFirstRosterAndAfterTheContextIsGone) {
  Cluster cluster(Wiring::shared_memory, 2);
  cluster.add();
  EXPECT_FALSE(cluster[2].world.is_member());
  EXPECT_REFUSED(cluster[2].world.barrier(), "no rank yet");
  EXPECT_REFUSED(cluster[2].world.source_rank(), "no ranks");

  const Group world = cluster[0].world;
  Work work = world.batch().barrier().start();
  cluster.remove(0);
  EXPECT_TRUE(work.done());
  EXPECT_REFUSED(work.wait(), "no longer exists");
  EXPECT_REFUSED(world.barrier(), "no longer exists");
}

TEST(Misuse, ForbiddingHoldsForOneThread) {
  Cluster cluster(Wiring::shared_memory, 1);
  cluster[0].comm.forbid("during the update");
  EXPECT_REFUSED(cluster[0].world.barrier(), "barrier is not allowed during the update");
  cluster.run([](Member& member, Rank) { member.world.barrier(); });
  cluster[0].comm.forbid(nullptr);
  cluster[0].world.barrier();
}

TEST(Misuse, BadLists) {
  Cluster cluster(Wiring::shared_memory, 1);
  CommContext& comm = cluster[0].comm;
  const int first = comm.group(Ranks{0}).index();
  EXPECT_REFUSED(comm.group(Ranks{}), "at least one");
  EXPECT_REFUSED(comm.group({0, -1}), "rank -1");
  EXPECT_REFUSED(comm.group({0, max_ranks}), "rank 65536");
  EXPECT_REFUSED(comm.group({1, 0, 1}), "rank 1 twice");
  EXPECT_EQ(comm.group(Ranks{0}).index(), first + 1);
}

TEST(Misuse, BadArgumentsSendNothing) {
  Cluster cluster(Wiring::shared_memory, 2);
  const Group& world = cluster[0].world;
  std::array<float, 100> floats{};
  std::array<double, 4> doubles{};
  const auto at = [&](std::size_t offset, std::size_t count) {
    return Buffer(&floats.at(offset), count);
  };
  const Buffer misaligned(reinterpret_cast<char*>(floats.data()) + 1, 1, DataType::float32);

  EXPECT_REFUSED(world.all_reduce(at(0, 4), at(50, 5)), "4 elements, but the output has 5");
  EXPECT_REFUSED(world.all_reduce(at(0, 4), doubles), "float32, but the output is float64");
  EXPECT_REFUSED(world.all_reduce(at(0, 4), at(1, 4)), "overlap");
  EXPECT_REFUSED(world.all_reduce({nullptr, 1, DataType::int8}), "null");
  EXPECT_REFUSED(world.all_reduce(at(0, SIZE_MAX)), "the limit is");
  EXPECT_REFUSED(world.all_reduce(misaligned), "not aligned");
  EXPECT_REFUSED(world.all_reduce(floats, ReduceOp{9}), "not a ReduceOp");
  EXPECT_REFUSED(world.all_reduce({floats.data(), 1, DataType{9}}), "not a DataType");
  EXPECT_REFUSED(world.broadcast(floats, 2), "no rank 2 in a group of 2");
  EXPECT_REFUSED(world.recv(floats, -1), "no rank -1");
  EXPECT_REFUSED(world.reduce(at(0, 4), {}, 0), "the output has 0");
  EXPECT_REFUSED(world.all_gather(at(0, 4), at(50, 9)), "should have 2 ranks x 4");
  EXPECT_REFUSED(world.all_gather(at(4, 4), at(0, 8)), "overlap");
  EXPECT_REFUSED(world.all_gather(at(0, 4), at(50, 9), Sizes{4}), "1 counts");
  EXPECT_REFUSED(world.all_gather(at(0, 4), at(50, 9), Sizes{4, 4}), "add up to 8");
  EXPECT_REFUSED(world.all_gather(at(0, 4), at(50, 3), Sizes{4, SIZE_MAX}), "add up to more");
  EXPECT_REFUSED(world.reduce_scatter(at(0, 9), at(50, 4), Sizes{5, 4}), "this rank's count is 5");
  EXPECT_REFUSED(world.gather(at(0, 4), at(50, 4), 0), "should have 2 ranks x 4");
  EXPECT_REFUSED(world.scatter(at(0, 4), at(50, 4), 0), "should have 2 ranks x 4");
  EXPECT_REFUSED(world.all_to_all(at(0, 3), at(50, 3)), "do not divide");
  EXPECT_REFUSED(world.all_to_all(at(0, 2), at(0, 2), Sizes{1, 1}, Sizes{1, 1}), "overlap");
  EXPECT_REFUSED(world.all_to_all(at(0, 2), at(9, 2), Sizes{1, 1}, Sizes{2, 0}), "sends itself 1");
  EXPECT_REFUSED(world.send(floats, 0), "in a Batch");
  EXPECT_REFUSED(world.batch().send(floats, 0).run(), "1 sends from rank 0 to itself, but 0 recvs");
  EXPECT_REFUSED(world.batch().send(at(0, 2), 0).recv(at(9, 3), 0).run(), "expects 3 float32");
  EXPECT_REFUSED(world.batch().send(at(0, 2), 0).recv(at(1, 2), 0).run(), "partly overlaps");
  EXPECT_REFUSED(world.batch().all_reduce(floats).broadcast(floats, 7).run(), "no rank 7");
  EXPECT_REFUSED(world.scatter_bytes({}, 0), "0 strings");
  EXPECT_REFUSED(world.gather_bytes("", 5), "no rank 5");
  const std::string_view too_long(reinterpret_cast<char*>(floats.data()),
                                  Group::max_string_bytes + 1);
  EXPECT_REFUSED(world.send_bytes(too_long, 1), "the limit is");

  cluster.run([](Member& member, Rank rank) {
    EXPECT_EQ(gather_world_ranks(member.world, rank), (Ranks{0, 1}));
  });
}

}  // namespace
}  // namespace regroup::test
