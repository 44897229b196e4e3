#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <latch>
#include <thread>

#include "src/collective/host/fair_mutex.hpp"
#include "tests/unit/collective/cluster.hpp"
#include "tests/unit/collective/trial.hpp"

namespace regroup::test {
namespace {

using namespace std::chrono_literals;
using Sizes = std::vector<std::size_t>;

std::int32_t sum_of(std::int32_t term, const Group& group) {
  group.all_reduce({&term, 1});
  return term;
}

class CommContexts : public testing::TestWithParam<Wiring> {
 protected:
  /// Makes a call on three ranks, with `odd` set on rank 2. Returns each rank's error message.
  using Call = std::function<void(const Group& world, Buffer floats, bool odd)>;
  static std::array<std::string, 3> disagree(const Call& call) {
    std::array<std::string, 3> messages;
    Cluster cluster(GetParam(), 3);
    cluster.run([&](Member& member, Rank rank) {
      std::vector<float> floats(1'000'000);
      member.world.barrier();
      messages.at(rank) =
          ending_of(Terminated::Reason::mismatch, [&] { call(member.world, floats, rank == 2); });
      EXPECT_THROW(member.world.barrier(), Terminated);
    });
    return messages;
  }

  static void expect_both_sides(const char* usual, const char* odd, const Call& call) {
    for (const std::string& message : disagree(call)) {
      EXPECT_SAYS(message, "operation 2 of group world");
      EXPECT_SAYS(message, std::string("called ") + usual);
      EXPECT_SAYS(message, std::string("rank 2 called ") + odd);
    }
  }
};

TEST_P(CommContexts, EveryRankSeesBothSidesOfAMismatch) {
  expect_both_sides("barrier", "all_reduce", [](const Group& world, Buffer floats, bool odd) {
    odd ? world.all_reduce(floats) : world.barrier();
  });
  expect_both_sides("all_reduce(sum) of 1000000 ", "all_reduce(sum) of 0 ",
                    [](const Group& world, Buffer floats, bool odd) {
                      world.all_reduce(odd ? floats.slice(0, 0) : floats);
                    });
  expect_both_sides("broadcast of 4 float32", "broadcast of 4 int32",
                    [](const Group& world, Buffer floats, bool odd) {
                      world.broadcast({floats.data(), 4, odd ? DataType::int32 : floats.type()}, 0);
                    });
  expect_both_sides("all_reduce(sum)", "all_reduce(max)",
                    [](const Group& world, Buffer floats, bool odd) {
                      world.all_reduce(floats, odd ? ReduceOp::max : ReduceOp::sum);
                    });
  expect_both_sides(
      "broadcast of 1000000 float32, root 0", "broadcast of 1000000 float32, root 2",
      [](const Group& world, Buffer floats, bool odd) { world.broadcast(floats, odd ? 2 : 0); });
  expect_both_sides("all_gather of 4 float32 in uneven", "all_gather of 4 float32 in uneven",
                    [](const Group& world, Buffer floats, bool odd) {
                      const Sizes counts = odd ? Sizes{2, 1, 1} : Sizes{1, 2, 1};
                      world.all_gather(floats.slice(9, counts[world.rank()]), floats.slice(0, 4),
                                       counts);
                    });
  expect_both_sides(
      "all_reduce(sum) of 4 float32 in coalesced", "all_reduce(sum) of 4 float32 in co",
      [](const Group& world, Buffer floats, bool odd) {
        const std::size_t cut = odd ? 1 : 2;
        world.batch().all_reduce(floats.slice(0, cut)).all_reduce(floats.slice(cut, 4 - cut)).run();
      });
  expect_both_sides("broadcast of 1 int64, root 2, for a byte string",
                    "broadcast of 1 int64, root 2",
                    [](const Group& world, Buffer floats, bool odd) {
                      if (odd) return world.broadcast({floats.data(), 1, DataType::int64}, 2);
                      world.broadcast_bytes("", 2);
                    });
}

TEST_P(CommContexts, EveryRankSeesAPairDisagreeInAnUnevenAllToAll) {
  const auto messages = disagree([](const Group& world, Buffer floats, bool odd) {
    world.all_to_all(floats.slice(0, 3), floats.slice(9, odd ? 7 : 3), Sizes{1, 1, 1},
                     odd ? Sizes{5, 1, 1} : Sizes{1, 1, 1});
  });
  EXPECT_SAYS(messages[0], "rank 0 sends 1 float32 to rank 2, which expects 5");
  EXPECT_SAYS(messages[1], "one of the other ranks");
  EXPECT_EQ(messages[2], messages[0]);
}

TEST_P(CommContexts, BothEndsSeeAMessageMismatch) {
  Cluster cluster(GetParam(), 2);
  cluster.run([](Member& member, Rank rank) {
    std::vector<float> values(3 + rank);
    const auto call = [&] {
      rank == 1 ? member.world.send(values, 0) : member.world.recv(values, 1);
    };
    EXPECT_SAYS(ending_of(Terminated::Reason::mismatch, call),
                "rank 1 called send of 4 float32, but world rank 0 called recv of 3 float32");
  });
}

TEST_P(CommContexts, ListsThatDifferAreAMismatch) {
  Cluster cluster(GetParam(), 2);
  cluster.run([](Member& member, Rank rank) {
    const Group group = member.comm.group({rank, 1 - rank});
    EXPECT_SAYS(ending_of(Terminated::Reason::mismatch, [&] { group.barrier(); }),
                "disagree on the members of group");
  });
}

TEST_P(CommContexts, WorkProgressesWhileNobodyWaits) {
  Cluster cluster(GetParam(), 3);
  const Trial trial{.size = 3, .count = 1'000'000};
  std::vector<Part> parts;
  std::vector<Work> works;
  parts.reserve(6);
  for (Rank rank = 0; rank < 3; ++rank) {
    for (const Group& group : {cluster[rank].world, cluster[rank].comm.group({2, 0, 1})}) {
      Batch batch = group.batch();
      parts.emplace_back(trial, group.rank()).add_to(batch);
      works.push_back(batch.start());
    }
    if (rank == 0) {
      EXPECT_FALSE(works[0].done());
      EXPECT_FALSE(cluster[0].comm.idle());
    }
  }
  for (Rank rank = 0; rank < 3; ++rank)
    EXPECT_TRUE(eventually([&] { return cluster[rank].comm.idle(); }));
  for (const Work& work : works) EXPECT_TRUE(work.done());
  for (const Part& part : parts) EXPECT_TRUE(part.correct());
}

TEST_P(CommContexts, ThreadsUseDifferentGroupsAtOnce) {
  Cluster cluster(GetParam(), 2);
  cluster.run([](Member& member, Rank) {
    std::array<std::jthread, 3> threads;
    for (std::jthread& thread : threads) {
      thread = std::jthread([group = member.comm.group({0, 1})] {
        for (int i = 0; i < 200; ++i) {
          std::array term{i + group.index()};
          i % 3 == 0 ? group.batch().all_reduce(term).start().wait() : group.all_reduce(term);
          EXPECT_EQ(term[0], 2 * (i + group.index()));
        }
      });
    }
  });
}

TEST_P(CommContexts, DroppingUnfinishedWorkAbortsTheStep) {
  Cluster cluster(GetParam(), 2);
  auto values = std::make_unique<std::vector<float>>(1'000'000);
  Work other = cluster[0].comm.group({0, 1}).batch().barrier().start();
  { const Work dropped = cluster[0].world.batch().all_reduce(*values).start(); }
  values.reset();

  EXPECT_TRUE(cluster[0].comm.idle());
  const Fault fault = fault_of([&] { other.wait(); });
  EXPECT_EQ(fault.cause, Cause::application);
  EXPECT_EQ(fault.member, cluster[0].id);
  EXPECT_SAYS(fault.evidence, "work on group world was dropped");
  EXPECT_TRUE(cluster[0].latch.tripped());
  cluster.recover();
  cluster.run([](Member& member, Rank) { EXPECT_EQ(sum_of(1, member.world), 2); });
}

TEST_P(CommContexts, TheLatchEndsEveryWait) {
  Cluster cluster(GetParam(), 3);
  Member& member = cluster[0];
  std::array<std::jthread, 2> threads;
  for (const Rank peer : {1, 2}) {
    threads.at(peer - 1) = std::jthread([group = member.comm.group({0, peer})] {
      const Fault fault = fault_of([&] { group.barrier(); });
      EXPECT_EQ(fault.evidence, "the first");
      EXPECT_EQ(fault.group, group.name());
      EXPECT_EQ(fault.operation, "barrier");
    });
  }
  const std::vector absent{cluster[1].id, cluster[2].id};
  EXPECT_TRUE(eventually([&] { return member.comm.awaited(5ms) == absent; }));
  EXPECT_TRUE(member.comm.awaited(1h).empty());
  cluster.raise(Cause::died, "the first");
  cluster.raise(Cause::died, "the second");
}

TEST(FairMutex, AThreadThatHasGivenUpIsOwedNoTurn) {
  collective::FairMutex lock;
  lock.lock();
  std::jthread([&] { EXPECT_FALSE(lock.try_lock_for(1ms)); }).join();
  lock.yield();
  std::atomic<bool> had_it = false;
  const std::jthread patient([&] {
    const std::unique_lock held(lock, 1min);
    had_it = held.owns_lock();
  });
  while (!had_it) lock.yield();
  lock.unlock();
}

TEST_P(CommContexts, ATimeoutNamesWhoWasAwaited) {
  Cluster cluster(GetParam(), 3,
                  [](CommContext::Settings& settings, int) { settings.op_timeout = 30ms; });
  const Group pair = cluster[0].comm.group({2, 0});
  const Fault fault = fault_of([&] { pair.barrier(); });
  EXPECT_EQ(fault.cause, Cause::timeout);
  EXPECT_EQ(fault.member, cluster[2].id);
  EXPECT_EQ(fault.rank, 2);
  EXPECT_SAYS(fault.evidence, "barrier on group [2,0] was unfinished after its timeout of 30 ms");

  const Work unwatched = cluster[1].world.batch().barrier().start();
  EXPECT_TRUE(eventually([&] { return cluster[1].latch.tripped(); }));
}

TEST_P(CommContexts, APeerThatIsGoneIsALinkFault) {
  Cluster cluster(GetParam(), 2);
  const MemberId gone = cluster.remove(1)->id;
  const Fault fault = fault_of([&] { cluster[0].world.barrier(); });
  EXPECT_EQ(fault.cause, Cause::link);
  EXPECT_EQ(fault.member, gone);
}

TEST_P(CommContexts, AMemberThatWasLeftOutCanComeBack) {
  Cluster cluster(GetParam(), 3);
  for (int i = 0; i < 3; ++i) {
    cluster.run([](Member& member, Rank) { EXPECT_EQ(sum_of(1, member.world), 3); });
    Roster smaller = cluster.next_roster();
    smaller.mesh = Mesh(2);
    smaller.entries.pop_back();
    cluster.run([&](Member& member, Rank rank) {
      if (rank == 2) return;
      cluster.install(rank, smaller);
      EXPECT_EQ(sum_of(1, member.world), 2);
    });
    cluster.recover();
  }
}

TEST_P(CommContexts, TrafficOfAnotherGenerationIsNeverTakenForThisOnes) {
  std::atomic<int> sent = 0;
  Cluster cluster(GetParam(), 2, [&](CommContext::Settings& settings, int) {
    settings.failpoint = [&](std::string_view, std::string_view) { ++sent; };
  });
  cluster.run([](Member& member, Rank) { member.comm.group(InternalGroup::vote).barrier(); });
  const Roster next = cluster.next_roster();
  cluster.install(0, next);

  // Rank 0 is a generation ahead, and both start the same first operation.
  std::array current{1};
  std::array stale{100};
  Work ahead = cluster[0].world.batch().all_reduce(current).start();
  Work behind = cluster[1].world.batch().all_reduce(stale).start();
  if (GetParam() == Wiring::ucx) {
    EXPECT_TRUE(eventually([&] { return sent == 4 && cluster[0].comm.dropped_messages() == 1; }));
  }
  EXPECT_FALSE(ahead.done());
  EXPECT_FALSE(behind.done());

  cluster.install(1, next);
  EXPECT_EQ(fault_of([&] { behind.wait(); }).generation, 0U);
  EXPECT_EQ(sum_of(2, cluster[1].world), 3);
  ahead.wait();
  EXPECT_EQ(current[0], 3);
  EXPECT_EQ(stale[0], 100);
}

TEST_P(CommContexts, AnotherJobIsKeptOut) {
  Cluster cluster(GetParam(), 2,
                  [](CommContext::Settings& settings, int index) { settings.job = index; });
  std::array<Work, 2> works{cluster[0].world.batch().barrier().start(),
                            cluster[1].world.batch().barrier().start()};
  if (GetParam() == Wiring::ucx) {
    EXPECT_TRUE(eventually([&] { return cluster[0].comm.dropped_messages() == 1; }));
    EXPECT_FALSE(works[0].done());
  } else {
    EXPECT_EQ(fault_of([&] { works[0].wait(); }).cause, Cause::link);
  }
}

TEST_P(CommContexts, ABlockedFailpointBlocksNothingElse) {
  std::latch entered(1);
  std::latch released(1);
  Cluster cluster(GetParam(), 2, [&](CommContext::Settings& settings, int index) {
    if (index != 0) return;
    settings.failpoint = [&](std::string_view group, std::string_view operation) {
      EXPECT_EQ(group, "world");
      EXPECT_EQ(operation, "all_reduce");
      entered.count_down();
      released.wait();
    };
  });
  const std::jthread hung([&] { EXPECT_THROW(sum_of(1, cluster[0].world), StepAborted); });
  EXPECT_EQ(sum_of(2, cluster[1].world), 3);  // The first message has left.
  entered.wait();
  EXPECT_TRUE(cluster[0].comm.awaited({}).empty());
  cluster.recover();
  released.count_down();
}

INSTANTIATE_TEST_SUITE_P(On, CommContexts, testing::Values(Wiring::shared_memory, Wiring::ucx),
                         [](const auto& each) { return to_string(each.param); });

}  // namespace
}  // namespace regroup::test
