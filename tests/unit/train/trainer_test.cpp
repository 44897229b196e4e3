// The whole trainer, with ranks as threads: every layout against the unsplit model.

#include "train/trainer.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <vector>

#include "tests/support/thread_job.hpp"
#include "train/pipeline.hpp"

namespace train {
namespace {

// Seven tokens and five microbatches divide by nothing, so shares are uneven.
constexpr Size size{
    .name = "test", .context = 2, .width = 16, .hidden = 24, .blocks = 4, .tokens = 7, .lr = 1e-3};
constexpr std::string_view text =
    "Pack my box with five dozen liquor jugs. How vexingly quick daft zebras jump!";

struct Layout {
  const char* name;
  regroup::MeshShape mesh;
  int dp = 1;
  std::size_t experts = 0;
  int microbatches = 5;

  int ranks() const { return mesh.tp * mesh.cp * mesh.pp * dp; }
  Settings settings() const {
    return {
        .size = size, .mesh = mesh, .experts = experts, .steps = 3, .microbatches = microbatches};
  }
};

std::string name_of(const testing::TestParamInfo<Layout>& info) { return info.param.name; }

struct Outcome {
  std::vector<double> losses;
  std::vector<double> norms;
  std::vector<Tensor> tensors;
  std::int64_t consumed = 0;
};

Outcome train_on(int ranks, const Settings& settings) {
  Outcome outcome;
  regroup::test::run_ranks(ranks, {}, [&](regroup::Job& job) {
    Trainer trainer(job, settings, text);
    job.run(settings.steps, [&](regroup::Step& step) {
      const regroup::StepResult result = trainer.step(step);
      EXPECT_FALSE(result.skipped);
      if (job.rank() != 0) return;
      outcome.losses.push_back(result.loss);
      outcome.norms.push_back(result.gradient_norm);
    });
    job.once([&] {
      std::vector<Tensor> tensors = trainer.gather();
      EXPECT_EQ(tensors.empty(), job.rank() != 0);
      if (job.rank() != 0) return;
      outcome.tensors = std::move(tensors);
      outcome.consumed = job.consumed_microbatches();
    });
  });
  return outcome;
}

template <class T>
void expect_close(const std::vector<T>& got, const std::vector<T>& want, double tolerance,
                  const std::string& what) {
  ASSERT_EQ(got.size(), want.size()) << what;
  double error = 0;
  double length = 0;
  for (std::size_t i = 0; i < want.size(); ++i) {
    error += std::pow(got[i] - want[i], 2);
    length += std::pow(want[i], 2);
  }
  EXPECT_LE(std::sqrt(error), tolerance * std::sqrt(length)) << what;
}

void expect_same_bits(const Outcome& got, const Outcome& want) {
  EXPECT_EQ(got.losses, want.losses);
  EXPECT_EQ(got.norms, want.norms);
  ASSERT_EQ(got.tensors.size(), want.tensors.size());
  for (std::size_t i = 0; i < want.tensors.size(); ++i) {
    EXPECT_TRUE(got.tensors[i] == want.tensors[i]) << want.tensors[i].name;
  }
}

class SplitModel : public testing::TestWithParam<Layout> {};

TEST_P(SplitModel, TrainsAsTheUnsplitOneUpToRounding) {
  Settings settings = GetParam().settings();
  const Outcome got = train_on(GetParam().ranks(), settings);
  settings.mesh = {};
  const Outcome want = train_on(1, settings);

  expect_close(got.losses, want.losses, 1e-6, "losses");
  expect_close(got.norms, want.norms, 1e-5, "gradient norms");
  ASSERT_EQ(got.tensors.size(), want.tensors.size());
  for (std::size_t i = 0; i < want.tensors.size(); ++i) {
    EXPECT_EQ(got.tensors[i].name, want.tensors[i].name);
    EXPECT_EQ(got.tensors[i].shape, want.tensors[i].shape);
    expect_close(got.tensors[i].values, want.tensors[i].values, 1e-3, want.tensors[i].name);
  }
}

INSTANTIATE_TEST_SUITE_P(Layouts, SplitModel,
                         testing::ValuesIn(std::vector<Layout>{
                             {"dp3", {}, 3},
                             {"tp2", {.tp = 2}},
                             {"tp3", {.tp = 3}},
                             {"pp3", {.pp = 3}},
                             {"pp4", {.pp = 4}},
                             {"pp4_with_fewer_microbatches_than_stages", {.pp = 4}, 1, 0, 2},
                             {"cp3", {.cp = 3}},
                             {"ep2", {.ep = 2}, 2, 4},
                             {"ep3_with_one_microbatch", {.ep = 3}, 3, 3, 1},
                             {"tp2_pp2_dp2", {.tp = 2, .pp = 2}, 2},
                             {"tp2_ep2", {.tp = 2, .ep = 2}, 2, 4},
                             {"cp2_ep4", {.cp = 2, .ep = 4}, 2, 4},
                             {"ep2_pp4_with_stages_that_have_no_experts", {.ep = 2, .pp = 4}, 2, 2},
                             {"tp2_cp2_ep2_pp2", {.tp = 2, .cp = 2, .ep = 2, .pp = 2}, 1, 4},
                         }),
                         name_of);

class ExactMode : public testing::TestWithParam<Layout> {};

TEST_P(ExactMode, GivesTheSameBitsForAnyDp) {
  Settings settings = GetParam().settings();
  settings.exact = true;
  const Outcome want = train_on(GetParam().ranks(), settings);
  for (const int factor : {2, 3}) {
    SCOPED_TRACE(factor);
    expect_same_bits(train_on(factor * GetParam().ranks(), settings), want);
  }
}

INSTANTIATE_TEST_SUITE_P(Layouts, ExactMode,
                         testing::ValuesIn(std::vector<Layout>{
                             {"plain", {}},
                             {"ranks_with_no_microbatch", {.pp = 2}, 1, 0, 1},
                             {"tp2_pp2", {.tp = 2, .pp = 2}},
                             {"cp2", {.cp = 2}},
                             {"ep2", {.ep = 2}, 2, 4},
                             {"cp2_ep2", {.cp = 2, .ep = 2}, 1, 4},
                         }),
                         name_of);

TEST(Trainer, RampAndBfloat16KeepExactModeExact) {
  const Settings settings{
      .size = size, .steps = 5, .microbatches = 5, .ramp = 4, .exact = true, .bf16 = true};
  const Outcome want = train_on(1, settings);
  EXPECT_EQ(want.consumed, 1 + 2 + 4 + 5 + 5);
  expect_same_bits(train_on(3, settings), want);
}

TEST(Trainer, LearnsWithEitherTypeOfWeights) {
  for (const bool bf16 : {false, true}) {
    Settings settings{.size = size, .steps = 100, .bf16 = bf16};
    settings.size.lr = 1e-2;
    const Outcome outcome = train_on(1, settings);
    EXPECT_NEAR(outcome.losses.front(), std::log(vocabulary), 0.5);
    EXPECT_LT(outcome.losses.back(), 1.0) << "bf16: " << bf16;
  }
}

TEST(Trainer, AnotherSeedGivesAnotherModel) {
  EXPECT_FALSE(train_on(1, {.size = size, .seed = 1}).tensors ==
               train_on(1, {.size = size, .seed = 2}).tensors);
}

TEST(Pipeline, RunsAheadByTheNumberOfLaterStages) {
  const auto spell = [](std::size_t microbatches, std::size_t later_stages) {
    std::string turns;
    for (const Turn turn : one_forward_one_backward(microbatches, later_stages)) {
      turns += turn.forward ? 'F' : 'B';
      turns += std::to_string(turn.microbatch);
    }
    return turns;
  };
  EXPECT_EQ(spell(3, 0), "F0B0F1B1F2B2");
  EXPECT_EQ(spell(4, 2), "F0F1F2B0F3B1B2B3");
  EXPECT_EQ(spell(2, 3), "F0F1B0B1");
  EXPECT_EQ(spell(0, 2), "");
}

TEST(Sizes, HaveTheParametersThatTheDocsState) {
  std::vector<std::size_t> counts;
  for (const Size& known : sizes) {
    Weights weights;
    const Model model(weights, {.size = known}, ModelCoordinates{});
    counts.push_back(0);
    for (const Weight& weight : weights.all()) counts.back() += weight.rows * weight.cols;
  }
  EXPECT_EQ(counts, (std::vector<std::size_t>{120'384, 4'839'040, 101'025'024}));
}

std::string refusal(const Settings& settings) {
  try {
    check_split(settings);
  } catch (const regroup::UsageError& error) {
    return error.what();
  }
  return "";
}

TEST(Sizes, SplitUpToFourWays) {
  for (const Size& known : sizes) {
    for (int n = 1; n <= 4; ++n) {
      EXPECT_EQ(refusal({.size = known, .mesh = {.tp = n, .cp = n, .pp = n}}), "");
    }
  }
}

TEST(Sizes, RefuseOtherSplitsWithTheArithmetic) {
  EXPECT_TRUE(refusal({.mesh = {.tp = 5}}).ends_with("192 = 5 x 38 + 2"));
  EXPECT_TRUE(refusal({.mesh = {.pp = 5}}).ends_with("4 < 5"));
  EXPECT_TRUE(refusal({.mesh = {.cp = 200}}).ends_with(" < 200"));
  EXPECT_TRUE(refusal({.mesh = {.ep = 2}, .experts = 3}).ends_with("3 = 2 x 1 + 1"));
  EXPECT_TRUE(refusal({.mesh = {.ep = 2}}).ends_with("--experts 0"));
}

}  // namespace
}  // namespace train
