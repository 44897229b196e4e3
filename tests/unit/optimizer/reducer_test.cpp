// The parts of the gradient reducer that only the PyTorch optimizer calls directly.

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>

#include "regroup/gradient_reducer.hpp"
#include "tests/support/thread_job.hpp"

namespace regroup::test {
namespace {

TEST(GradientReducer, ASumIsRoundedOnceHoweverRanksShareItsTerms) {
  constexpr double infinite = std::numeric_limits<double>::infinity();
  const std::vector<std::pair<std::vector<double>, double>> cases = {{{}, 0},
                                                                     {{1e300, 1, -1e300}, 1},
                                                                     {std::vector(10, 0.1), 1},
                                                                     {{5e-324, -3.5}, -3.5},
                                                                     {{infinite, 1}, infinite},
                                                                     {{1e308, 1e308}, infinite}};
  run_ranks(2, {}, [&](Job& job) {
    job.once([&] {
      for (const auto& [terms, sum] : cases) {
        for (std::size_t cut = 0; cut <= terms.size(); ++cut) {
          const std::span all(terms);
          const auto own = job.rank() == 0 ? all.first(cut) : all.subspan(cut);
          EXPECT_EQ(detail::summarize_step(job.world(), {}, {}, own, 1, 1, 0).loss, sum);
        }
      }
    });
  });
}

TEST(GradientReducer, ClipsByTheNormOfAllRanksAndSkipsIfOneOverflows) {
  run_ranks(2, {}, [](Job& job) {
    job.once([&] {
      std::array squares{job.rank() == 0 ? 36.0 : 64.0};
      const detail::StepSummary clipped =
          detail::summarize_step(job.world(), squares, {}, {}, 2, 0.5, 1);
      EXPECT_FALSE(clipped.skipped);
      EXPECT_EQ(clipped.gradient_norm, 5);
      EXPECT_EQ(clipped.scale, 0.5 * (1 / (5 + 1e-6)));

      if (job.rank() == 1) squares[0] = std::nan("");
      const detail::StepSummary skipped =
          detail::summarize_step(job.world(), squares, {}, {}, 2, 0.5, 1);
      EXPECT_TRUE(skipped.skipped);
      EXPECT_EQ(skipped.gradient_norm, std::numeric_limits<double>::infinity());
    });
  });
}

TEST(GradientReducer, TheLimitOfATermAllowsForEveryMicrobatchAndContextRank) {
  // With 40 fraction bits, 8 microbatches and cp = 4, a term must be below 2^(62 - 40) / 32.
  const detail::FixedPointFormat format(Mesh(4, {.cp = 4}), 8, 1, 40, 1);
  std::array<std::int64_t, 2> sums{1, 1};
  EXPECT_TRUE(format.accumulate(std::array{0x1.fffffep16F, -0x1.8p-40F}, sums));
  EXPECT_EQ(sums, (std::array<std::int64_t, 2>{1 + std::llrint(0x1.fffffep56), -1}));
  EXPECT_FALSE(format.accumulate(std::array{0.0F, 0x1p17F}, sums));
  EXPECT_THROW(static_cast<void>(format.accumulate(std::array{0.0F}, sums)), UsageError);
}

}  // namespace
}  // namespace regroup::test
