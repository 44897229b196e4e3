// Tests of when a program may write protected state, and what becomes of its writes.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <filesystem>

#include "tests/support/thread_job.hpp"
#include "tests/support/thrown.hpp"

namespace regroup {
namespace {

using Weight = std::array<std::int64_t, 1>;

void on_ranks(int ranks, const std::function<void(Job&)>& program, Options options = {}) {
  options.heartbeat_timeout = std::chrono::minutes(1);
  options.op_timeout = std::chrono::minutes(1);
  test::run_ranks(ranks, options, program);
}

void do_nothing(Step& /*step*/) {}

TEST(CommitPoint, RunsEarlierUpdatesFirstAndTheRestOfTheBodyOnce) {
  on_ranks(2, [](Job& job) {
    std::string events;
    job.run(1, [&](Step& step) {
      events += "compute ";
      step.on_update([&] { events += "earlier "; });
      step.on_commit([&] { events += "committed"; });
      if (job.generation() == 0) job.abort("a test");
      EXPECT_FALSE(step.committed());
      step.commit();
      step.commit();
      EXPECT_TRUE(step.committed());
      step.on_update([&] { events += "later "; });
      events += "rest ";
      EXPECT_TRUE(refused([&] { job.world().barrier(); }, "an update"));
    });
    EXPECT_TRUE(events.ends_with("compute earlier rest later committed")) << events;
    EXPECT_EQ(events.find("rest"), events.rfind("rest"));
    EXPECT_EQ(job.generation(), 1U);
  });
}

TEST(CommitPoint, CommitsNothingIfItsExceptionIsSwallowed) {
  on_ranks(1, [](Job& job) {
    int attempts = 0;
    job.run(1, [&](Step& step) {
      if (++attempts > 1) return;
      job.abort("a test");
      EXPECT_THROW(step.commit(), StepAborted);
      EXPECT_THROW(step.commit(), StepAborted);
    });
    EXPECT_EQ(attempts, 2);
  });
}

TEST(CommitPoint, AnExceptionAfterItEndsTheMember) {
  on_ranks(1, [](Job& job) {
    const auto body = [](Step& step) {
      step.commit();
      throw std::range_error("half done");
    };
    EXPECT_THROW(job.run(1, body), std::range_error);
    EXPECT_THROW(job.run(1, do_nothing), Terminated);
  });
}

TEST(Writes, BetweenCallsAreKeptThroughAFault) {
  on_ranks(2, [](Job& job) {
    Weight weight{};
    Weight cursor{};
    const Registration a = job.protect("weight", weight, Protection::replicated, job.world());
    const Registration b = job.protect("cursor", cursor, Protection::rewound, job.world());
    job.run(1, do_nothing);
    weight[0] = 5;
    cursor[0] = 7;
    if (job.rank() == 1) job.abort("a test");
    job.run(2, do_nothing);
    EXPECT_EQ(weight[0], 5);
    EXPECT_EQ(cursor[0], 7);
  });
}

TEST(Writes, ThatDifferAreRefusedWhateverTheMajority) {
  on_ranks(3, [](Job& job) {
    Weight weight{};
    const Registration kept = job.protect("weight", weight, Protection::replicated, job.world());
    job.run(1, do_nothing);
    if (job.rank() == 0) weight[0] = 5;
    EXPECT_TRUE(refused([&] { job.run(2, do_nothing); }, "on some ranks only"));
  });
}

TEST(Writes, BeforeTheCommitPointAreRefusedAndNotCalledDamage) {
  on_ranks(2, [](Job& job) {
    Weight weight{};
    const Registration kept = job.protect("weight", weight, Protection::replicated, job.world());
    EXPECT_TRUE(refused([&] { job.run(1, [&](Step&) { ++weight[0]; }); },
                        "the program has written 'weight' before the commit point"));
  });
}

TEST(Writes, ThatBeginLateAreRefusedWhetherOrNotTheyDifferByRank) {
  for (const int by_rank : {0, 1}) {
    on_ranks(2, [&](Job& job) {
      std::vector<int> rows(100);
      const Registration kept = job.protect("rows", rows, Protection::replicated, job.world());
      const auto body = [&](Step& step) {
        if (step.number() == 3) std::ranges::fill(rows, 1 + by_rank * job.rank());
      };
      EXPECT_TRUE(refused([&] { job.run(5, body); }, "has written 'rows' before the commit point"));
      EXPECT_EQ(job.step(), 2);
    });
  }
}

TEST(Writes, AreNotSuspectedInBitsThatFlipInEveryCopyAtOnce) {
  on_ranks(2, [](Job& job) {
    std::vector<int> rows(10'000);
    const Registration kept = job.protect("rows", rows, Protection::replicated, job.world());
    job.run(5, [&](Step& step) {
      if (step.number() == 3 && job.generation() == 0) rows[5000UL * job.rank()] ^= 16;
    });
    EXPECT_GT(job.generation(), 0);
    EXPECT_EQ(rows, std::vector<int>(10'000));
  });
}

/// Runs a step, a section that calls `change` in the first generation, and another step.
void change_in_section(Job& job, const std::function<void()>& change) {
  job.run(1, do_nothing);
  job.once([&] {
    if (job.generation() == 0) change();
  });
  job.run(2, do_nothing);
}

TEST(Writes, AreNotSuspectedInBitsThatFlipInEveryCopyDuringASection) {
  for (const int ranks : {1, 2}) {
    on_ranks(ranks, [](Job& job) {
      std::vector<int> rows(20'000);
      const Registration kept = job.protect("rows", rows, Protection::replicated, job.world());
      change_in_section(job, [&] { rows[5000UL * job.rank()] ^= 16; });
      EXPECT_GT(job.generation(), 0);
      EXPECT_EQ(rows, std::vector<int>(20'000));
    });
  }
}

TEST(Writes, InASectionAreRefusedAtOnceIfTheyAreWide) {
  for (const int ranks : {1, 2}) {
    on_ranks(ranks, [](Job& job) {
      std::vector<int> rows(20'000);
      const Registration kept = job.protect("rows", rows, Protection::replicated, job.world());
      EXPECT_TRUE(refused([&] { change_in_section(job, [&] { std::ranges::fill(rows, 1); }); },
                          "the program has written 'rows' in a section"));
    });
  }
}

TEST(Writes, OfOneNumberByALoneRankInASectionAreRefusedOnceTheyRepeat) {
  on_ranks(1, [](Job& job) {
    Weight weight{};
    const Registration kept = job.protect("weight", weight, Protection::replicated, job.world());
    job.run(1, do_nothing);
    EXPECT_TRUE(refused([&] { job.once([&] { weight[0] = 5; }); },
                        "the program has written 'weight' in a section"));
  });
}

TEST(Writes, OfABodyThatThrewAreNotAdoptedByTheNextCall) {
  on_ranks(2, [](Job& job) {
    Weight weight{};
    const Registration kept = job.protect("weight", weight, Protection::replicated, job.world());
    const auto body = [&](Step& step) {
      if (step.number() != 2 || job.rank() != 0 || job.generation() != 0) return;
      weight[0] = 5;
      throw std::range_error("");
    };
    if (job.rank() == 0) {
      EXPECT_THROW(job.run(3, body), std::range_error);
    }
    job.run(3, body);
    EXPECT_EQ(weight[0], 0);
  });
}

TEST(Writes, OfAnUpdateThatDiffersByRankAreFoundAtTheEnd) {
  on_ranks(2, [](Job& job) {
    Weight weight{};
    const Registration kept = job.protect("weight", weight, Protection::replicated, job.world());
    const auto body = [&](Step& step) {
      step.commit();
      if (step.number() == 3) weight[0] = job.rank();
    };
    EXPECT_TRUE(refused([&] { job.run(3, body); }, "the copies of 'weight' differ"));
  });
}

TEST(ResizableState, GetsItsSizeBackWhenAStepIsRedone) {
  on_ranks(2, [](Job& job) {
    std::vector<std::int64_t> log;
    const auto resize = [&](std::size_t count) {
      log.resize(count);
      return Buffer(log);
    };
    const ResizableState state =
        job.protect_resizable("log", log, resize, Protection::rewound, job.world());
    job.run(3, [&](Step& step) {
      log.insert(log.end(), 5000, step.number());
      state.assign(log);
      if (step.number() == 2 && job.generation() == 0) job.abort("a test");
    });
    ASSERT_EQ(log.size(), 15'000U);
    EXPECT_EQ(log[9'999], 2);
    EXPECT_EQ(log[10'000], 3);
  });
}

TEST(WorldLimit, TurnsSurplusRanksIntoSpares) {
  std::atomic<int> finishers = 0;
  const auto program = [&](Job& job) {
    job.run(2, do_nothing);
    EXPECT_TRUE(refused([&] { job.limit_world_size(0); }, "fewer than 1"));
    job.limit_world_size(2);
    job.run(5, [&](Step&) { EXPECT_EQ(job.world_size(), 2); });
    ++finishers;
  };
  EXPECT_THAT(message_of<Terminated>([&] { on_ranks(3, program); }), testing::HasSubstr("spare"));
  EXPECT_EQ(finishers, 2);
}

TEST(LastStep, IsSavedWithTheMeshOfAJobThatNeverRecovered) {
  Options options;
  options.checkpoint_dir = testing::TempDir() + "last-step-" + std::to_string(::getpid());
  std::atomic<int> steps = 0;
  const auto program = [&](Job& job) {
    job.set_mesh({.tp = 2});
    Weight weight{};
    const Registration kept = job.protect("w", weight, Protection::replicated, job.group("dp"));
    const auto body = [&](Step& step) {
      step.commit();
      weight[0] += 1 + job.rank();
      ++steps;
    };
    // The second run ends too soon after the first to save, so step 2 is saved on the way out.
    job.run(1, body);
    job.run(2, body);
    EXPECT_EQ(weight[0], 2 * (1 + job.rank()));
  };
  on_ranks(2, program, options);
  EXPECT_NO_THROW(on_ranks(2, program, options));
  EXPECT_EQ(steps, 4);
  std::filesystem::remove_all(options.checkpoint_dir);
}

}  // namespace
}  // namespace regroup
