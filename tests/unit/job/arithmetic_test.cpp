// Tests of alarms, audits and skipped steps in a program with an update of its own, on ranks that
// are threads. Evictions need processes, and are in tests/python/test_arithmetic.py.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "tests/support/thread_job.hpp"

namespace regroup {
namespace {

/// Adds up the ids of all microbatches, as a gradient would be.
struct Summing {
  explicit Summing(Job& joined) : job(joined) {
    job.set_batching({.microbatches = 3});
    kept = job.protect("total", total, Protection::replicated, job.world());
    counted = job.protect("calls", calls, Protection::rewound, job.world());
  }

  void run(std::int64_t steps, const std::function<void(Step&, double& gradient)>& tamper) {
    job.run(steps, [&](Step& step) {
      ++calls[0];
      ++bodies;
      std::array gradient{0.0};
      for (const MicrobatchId id : step.microbatches()) gradient[0] += static_cast<double>(id);
      tamper(step, gradient[0]);
      step.check(gradient);
      job.world().all_reduce(gradient);
      step.on_update([this, gradient] { total[0] += gradient[0]; });
      step.commit();
      EXPECT_FALSE(step.replaying());
      if (step.skipped()) skipped.push_back(step.number());
    });
    EXPECT_EQ(calls[0], steps);
    EXPECT_EQ(job.skipped_steps(), skipped);
    EXPECT_EQ(job.generation(), 0U);
  }

  Job& job;
  std::array<double, 1> total{};
  std::array<std::int64_t, 1> calls{};
  int bodies = 0;
  std::vector<std::int64_t> skipped;
  Registration kept;
  Registration counted;
};

constexpr double four_steps = 66;  // The sum of the ids below 12.
constexpr double second_step = 3 + 4 + 5;

Options patient() {
  Options options;
  options.heartbeat_timeout = options.op_timeout = std::chrono::minutes(1);
  return options;
}

TEST(Arithmetic, APassingFaultIsRedone) {
  for (const int ranks : {1, 2, 3}) {
    test::run_ranks(ranks, patient(), [](Job& job) {
      Summing program(job);
      bool has_struck = job.rank() != 0;
      program.run(4, [&](Step& step, double& gradient) {
        if (step.number() == 2 && !std::exchange(has_struck, true)) gradient = NAN;
      });
      EXPECT_EQ(program.total[0], four_steps);
      EXPECT_EQ(program.bodies, 4 + 2);
    });
  }
}

TEST(Arithmetic, BadDataIsSkippedOnAllRanks) {
  for (const int ranks : {1, 2, 3}) {
    for (const bool is_by_rank : {false, true}) {
      test::run_ranks(ranks, patient(), [&](Job& job) {
        Summing program(job);
        program.run(4, [&](Step& step, double& gradient) {
          const bool is_bad =
              is_by_rank ? step.number() == 2 : std::ranges::count(step.microbatches(), 4) != 0;
          if (is_by_rank) gradient = step.number() == 2 ? job.rank() : gradient;
          if (is_bad && (!is_by_rank || job.rank() == 0)) gradient = INFINITY;
        });
        EXPECT_EQ(program.total[0], four_steps - second_step);
        EXPECT_EQ(program.skipped, std::vector<std::int64_t>{2});
      });
    }
  }
}

TEST(Arithmetic, OneRankCanSkipAStepWithNoReplay) {
  test::run_ranks(3, patient(), [](Job& job) {
    Summing program(job);
    program.run(4, [&](Step& step, double&) {
      if (step.number() == 2 && job.rank() == 1) step.skip("a torn sample");
    });
    EXPECT_EQ(program.total[0], four_steps - second_step);
    EXPECT_EQ(program.bodies, 4);
  });
}

TEST(Arithmetic, BodiesAreAuditedOnlyOnRequest) {
  for (const bool is_requested : {false, true}) {
    Options options = patient();
    if (is_requested) options.audit_every = 3;
    test::run_ranks(3, options, [&](Job& job) {
      Summing program(job);
      std::vector<MicrobatchId> replayed;
      program.run(4, [&](Step& step, double&) {
        if (step.replaying()) replayed.push_back(step.microbatches()[0]);
      });
      EXPECT_EQ(program.total[0], four_steps);
      const MicrobatchId next = (job.rank() + 1) % 3;
      EXPECT_EQ(replayed,
                is_requested ? (std::vector{next, 6 + next}) : std::vector<MicrobatchId>{});
    });
  }
}

TEST(Arithmetic, AnAuditKeepsAnInjectedErrorOut) {
  for (const int ranks : {1, 2, 3}) {
    Options options = patient();
    options.audit_every = 1;
    options.inject = "glitch@rank=0,step=3,error=bits";
    test::run_ranks(ranks, options, [](Job& job) {
      Summing program(job);
      program.run(4, [](Step&, double&) {});
      EXPECT_EQ(program.total[0], four_steps);
      EXPECT_EQ(program.bodies, 2 * 4 + 3);
    });
  }
}

TEST(Arithmetic, ASkipNeedsAReasonAndMustComeBeforeTheCommitPoint) {
  test::run_ranks(1, patient(), [](Job& job) {
    job.run(1, [](Step& step) {
      EXPECT_THROW(step.skip(""), UsageError);
      step.commit();
      EXPECT_THROW(step.skip("too late"), UsageError);
      EXPECT_THROW(step.alarm("too late"), UsageError);
    });
    EXPECT_TRUE(job.skipped_steps().empty());
  });
}

}  // namespace
}  // namespace regroup
