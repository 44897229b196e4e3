// Tests of Job's contract, on ranks that are threads of one process: how misuse is refused, and
// what steps and sections promise.

#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <limits>

#include "tests/support/thread_job.hpp"
#include "tests/support/thrown.hpp"

namespace regroup {
namespace {

using Value = std::array<std::int64_t, 1>;
using Reason = Terminated::Reason;

void run_ranks(int ranks, const std::function<void(Job&)>& program, Options options = {}) {
  options.heartbeat_timeout = std::chrono::minutes(1);
  options.op_timeout = std::chrono::minutes(1);
  test::run_ranks(ranks, options, program);
}

void idle(Step& /*step*/) {}

Terminated end_of(int ranks, const std::function<void(Job&)>& program) {
  try {
    run_ranks(ranks, program);
  } catch (const Terminated& end) {
    return end;
  }
  return {Reason::finished, "it was not terminated"};
}

TEST(JobMisuse, DeclarationsAreFrozenAtTheFirstStep) {
  run_ranks(1, [](Job& job) {
    Value value{};
    job.run(1, idle);
    const std::string why = "before the first step";
    EXPECT_TRUE(
        refused([&] { (void)job.protect("a", value, Protection::rewound, job.world()); }, why));
    EXPECT_TRUE(refused([&] { (void)job.shard("a", {.count = 1}, job.world()); }, why));
    EXPECT_TRUE(refused([&] { job.set_batching({}); }, why));
    EXPECT_TRUE(refused([&] { job.set_mesh({.order = "dp"}); }, why));
    EXPECT_TRUE(refused([&] { job.require_same("a", "b"); }, why));
    EXPECT_TRUE(refused([&] { (void)job.on_start([] {}); }, why));
    EXPECT_TRUE(refused([&] { (void)job.on_publish([] {}); }, why));
    job.run(2, idle);
    EXPECT_EQ(job.step(), 2);
  });
}

TEST(JobMisuse, ALongPhaseNeedsANameAndALimitAndMayOutliveItsJob) {
  using namespace std::chrono_literals;
  Registration phase;
  run_ranks(1, [&](Job& job) {
    EXPECT_TRUE(refused([&] { (void)job.long_phase("", 1s); }, "needs a name"));
    EXPECT_TRUE(refused([&] { (void)job.long_phase(std::string(201, 'a'), 1s); }, "200 bytes"));
    EXPECT_TRUE(refused([&] { (void)job.long_phase("a", -1s); }, "limit"));
    EXPECT_TRUE(refused([&] { (void)job.long_phase("a", Duration::max()); }, "limit"));
    EXPECT_TRUE(refused([&] { job.log_scalar("", 1); }, "name"));
    phase = job.long_phase("a", 1s);
  });
}

TEST(JobMisuse, StateNeedsAUniqueNameMemoryAndAGroupOfAllItsCopies) {
  run_ranks(2, [](Job& job) {
    job.set_mesh({.tp = 2});
    Value value{};
    const auto declare = [&](const char* name, Buffer memory, const Group& group) {
      return [&job, name, memory, group] {
        (void)job.protect(name, memory, Protection::rewound, group);
      };
    };
    const Registration kept = job.protect("a", value, Protection::rewound, job.world());
    EXPECT_TRUE(refused(declare("a", value, job.world()), "already declared"));
    EXPECT_TRUE(refused(declare("", value, job.world()), "needs a name"));
    EXPECT_TRUE(refused(declare("a@b", value, job.world()), "'@'"));
    EXPECT_TRUE(refused(declare("regroup/a", value, job.world()), "Regroup's"));
    EXPECT_TRUE(refused(declare("b", {nullptr, 1, DataType::int64}, job.world()), "no memory"));
    EXPECT_TRUE(refused(declare("b", value, job.group("tp")), "all of its copies"));
    EXPECT_TRUE(refused(declare("b", value, job.group(std::vector{0, 1})), "list of ranks"));
    EXPECT_TRUE(refused([&] { (void)job.shard("b", {.granule = 0}, job.world()); }, "granule"));
    EXPECT_TRUE(refused([&] { job.set_mesh({.pp = 2}); }, "before any state"));
    job.run(1, idle);
  });
}

TEST(JobMisuse, ArgumentsHaveLimits) {
  run_ranks(1, [](Job& job) {
    EXPECT_TRUE(refused([&] { job.set_batching({.microbatches = 0}); }, "microbatches"));
    EXPECT_TRUE(
        refused([&] { job.set_batching({.microbatches = (1 << 20) + 1}); }, "microbatches"));
    EXPECT_TRUE(refused([&] { job.require_same("a", std::string(5000, 'x')); }, "limit"));
    EXPECT_TRUE(refused([&] { job.set_mesh({.tp = 2}); }, "not divisible"));
    EXPECT_TRUE(refused([&] { job.run(-1, idle); }, "last step"));
    EXPECT_TRUE(refused([&] { job.run(1, nullptr); }, "body"));
    EXPECT_TRUE(refused([&] { job.once(nullptr); }, "body"));
    EXPECT_TRUE(refused([&] { job.recover(); }, "no fault"));
    EXPECT_TRUE(refused([&] { job.roll_back(0, "too early"); }, "body of a step"));
    job.set_batching({.microbatches = 2, .ramp = [](std::int64_t) { return 3; }});
    EXPECT_TRUE(refused([&] { job.run(1, idle); }, "ramp gives 3"));
  });
}

TEST(JobMisuse, StepsDoNotNestAndUpdatesDoNotCommunicate) {
  const auto program = [](Job& job) {
    job.run(1, [&](Step& step) {
      EXPECT_TRUE(refused([&] { job.run(2, idle); }, "from a step"));
      EXPECT_TRUE(refused([&] { job.once([] {}); }, "from a step"));
      EXPECT_TRUE(refused([&] { job.recover(); }, "from a step"));
      EXPECT_TRUE(refused([&] { job.roll_back(5, "the future"); }, "cannot roll back"));
      EXPECT_TRUE(refused([&] { job.roll_back(0, "nowhere"); }, "checkpoint folder"));
      EXPECT_TRUE(refused([&] { step.on_update(nullptr); }, "empty"));
      step.on_update([&] { EXPECT_TRUE(refused([&] { job.world().barrier(); }, "an update")); });
      step.on_commit([&] { EXPECT_TRUE(refused([&] { job.world().barrier(); }, "commit hook")); });
    });
    EXPECT_EQ(job.step(), 1);
    EXPECT_EQ(job.generation(), 0U);
  };
  run_ranks(2, program, {.checkpoint_memory = 0});
}

TEST(JobMisuse, RunIsRefusedOnceStateHasBeenDestroyed) {
  run_ranks(1, [](Job& job) {
    Value value{};
    Registration kept = job.protect("a", value, Protection::rewound, job.world());
    job.run(1, idle);
    kept = {};
    EXPECT_TRUE(refused([&] { job.run(2, idle); }, "destroyed"));
    EXPECT_TRUE(job.once([] {}));
  });
}

TEST(JobMisuse, AnUpdateThatThrowsEndsTheMember) {
  const Terminated end = end_of(1, [](Job& job) {
    job.run(1, [](Step& step) { step.on_update([] { throw std::runtime_error("half done"); }); });
  });
  EXPECT_EQ(end.reason(), Reason::failed);
  EXPECT_NE(std::string(end.what()).find("half done"), std::string::npos);
}

TEST(JobMisuse, RanksThatRunDifferentStepsAreAMismatch) {
  EXPECT_EQ(end_of(2, [](Job& job) { job.run(2 + job.rank(), idle); }).reason(), Reason::mismatch);
}

TEST(JobMisuse, RanksWithDifferentSettingsAreAMismatch) {
  const Terminated end = end_of(2, [](Job& job) {
    job.require_same("data", job.rank() == 0 ? "this file" : "that file");
    job.run(std::numeric_limits<int>::max(), idle);
  });
  EXPECT_EQ(end.reason(), Reason::mismatch);
  EXPECT_NE(std::string(end.what()).find("that file"), std::string::npos);
}

TEST(Steps, ASwallowedFaultStillCommitsNothing) {
  run_ranks(3, [](Job& job) {
    Value total{};
    Value cursor{};
    const Registration a = job.protect("total", total, Protection::replicated, job.world());
    const Registration b = job.protect("cursor", cursor, Protection::rewound, job.world());
    job.run(3, [&](Step& step) {
      ++cursor[0];
      if (job.rank() == 1 && step.number() == 2 && job.generation() == 0) job.abort("a test");
      Value ones{1};
      try {
        job.world().all_reduce(ones);
      } catch (const StepAborted&) {
        ones[0] = 1000;
      }
      step.on_update([&total, ones] { total[0] += ones[0]; });
    });
    EXPECT_EQ(total[0], 9);
    EXPECT_EQ(cursor[0], 3);
    EXPECT_EQ(job.generation(), 1U);
  });
}

TEST(Steps, AnExceptionReachesTheCallerWhoMayCallRunAgain) {
  run_ranks(2, [](Job& job) {
    Value cursor{};
    const Registration kept = job.protect("cursor", cursor, Protection::rewound, job.world());
    const auto body = [&](Step& step) {
      ++cursor[0];
      if (job.rank() == 0 && step.number() == 2 && job.generation() == 0)
        throw std::range_error("");
    };
    if (job.rank() == 0) {
      EXPECT_THROW(job.run(3, body), std::range_error);
      EXPECT_EQ(cursor[0], 1);
    }
    job.run(3, body);
    EXPECT_EQ(cursor[0], 3);
  });
}

TEST(Steps, ShareOutEveryMicrobatchOnceWithSeedsThatIgnoreTheRank) {
  std::array<std::atomic<int>, 2 + 5 + 5> uses{};
  run_ranks(3, [&](Job& job) {
    job.set_batching({5, 11, [](std::int64_t consumed) { return consumed == 0 ? 2 : 5; }});
    job.run(3, [&](Step& step) {
      for (const MicrobatchId id : step.microbatches()) ++uses.at(id);
      Value seed{static_cast<std::int64_t>(step.seed(7))};
      job.world().broadcast(seed, 0);
      EXPECT_EQ(static_cast<std::uint64_t>(seed[0]), step.seed(7));
      EXPECT_NE(step.seed(7), step.seed(8));
    });
    EXPECT_EQ(job.consumed_microbatches(), std::ssize(uses));
  });
  for (const std::atomic<int>& count : uses) EXPECT_EQ(count, 1);
}

TEST(Sections, RunAgainUntilTheySucceedEverywhere) {
  run_ranks(2, [](Job& job) {
    std::vector<std::string> events;
    const Registration before =
        job.before_recovery([&](const Fault& fault) { events.push_back(fault.evidence); });
    const Registration after = job.after_recovery([&](const Recovery& recovery) {
      events.push_back("generation " + std::to_string(recovery.generation));
    });
    EXPECT_TRUE(job.once([&] {
      if (job.rank() == 0 && job.generation() == 0) job.abort("once more");
      job.world().barrier();
      events.emplace_back("done");
    }));
    EXPECT_EQ(events, (std::vector<std::string>{"once more", "generation 1", "done"}));
  });
}

}  // namespace
}  // namespace regroup
