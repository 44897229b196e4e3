#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>

#include "tests/support/thread_job.hpp"
#include "tests/unit/optimizer/model.hpp"

namespace regroup::test {
namespace {

constexpr DataType bf16 = DataType::bfloat16;
constexpr float infinity = std::numeric_limits<float>::infinity();

/// Sizes that put shard boundaries inside parameters, and parameter boundaries inside vectors.
std::vector<Tensor> mixed_tensors() {
  return {{.count = 2500},
          {.count = 7, .group = 1},
          {.count = 300, .frozen = true},
          {.count = 0},
          {.count = 1501, .type = bf16},
          {.count = 33, .type = bf16, .group = 2},
          {.count = 1100, .expert = true},
          {.count = 1200, .group = 2}};
}

AdamW full_adam() {
  // A large epsilon keeps a gradient that cancels to almost 0 from magnifying its rounding.
  return {.lr = 0.05,
          .beta2 = 0.95,
          .epsilon = 1e-3,
          .weight_decay = 0.1,
          .clip_norm = 10,
          .schedule = warm_up_then_cosine(2, 6),
          .groups = {{.weight_decay = 0.0}, {.lr_scale = 0.5, .weight_decay = 0.3}}};
}

enum class Finish { never, always, erratically };

struct Training {
  int ranks = 3;
  int replicas = 2;
  int microbatches = 4;
  int steps = 6;
  std::vector<Tensor> tensors = mixed_tensors();
  AdamW adam = full_adam();
  OptimizerOptions options = {.bucket_bytes = 4096};
  Finish finish = Finish::never;
  /// May change a gradient before it is accumulated.
  std::function<void(MicrobatchId, std::size_t parameter, std::vector<float>&)> tamper = {};
  /// Run in the body, around the optimizer's step().
  std::function<void(Job&, Step&, ReplicaOptimizer&)> before_step = {};
  std::function<void(Job&, Step&, ReplicaOptimizer&)> after_step = {};
};

void backward(const Training& training, const Model& model, ReplicaOptimizer& optimizer, Step& step,
              bool finish) {
  for (const MicrobatchId id : step.microbatches()) {
    optimizer.add_loss(step, Model::loss(id));
    for (std::size_t p = training.tensors.size(); p-- > 0;) {
      if (!training.tensors[p].frozen) {
        std::vector<float> gradient = model.gradient(id, p);
        for (float& value : gradient) value *= static_cast<float>(optimizer.loss_scale());
        if (training.tamper) training.tamper(id, p, gradient);
        optimizer.accumulate(step, p, gradient);
      }
      if (finish && id == step.microbatches().back()) optimizer.finish(step, p);
    }
  }
}

void collect(Job& job, const Model& model, const ReplicaOptimizer& optimizer, Outcome& outcome) {
  const std::size_t count = model.parameters().size();
  outcome.state.resize(count);
  job.once([&] {
    for (std::size_t p = 0; p < count; ++p) {
      if (!model.parameters()[p].frozen) outcome.state[p] = optimizer.gather(p);
    }
  });
  for (std::size_t p = 0; p < count; ++p) outcome.values.push_back(model.values(p));
}

void expect_identical(const Outcome& actual, const Outcome& expected) {
  ASSERT_EQ(actual.steps.size(), expected.steps.size());
  for (std::size_t s = 0; s < actual.steps.size(); ++s) {
    EXPECT_EQ(actual.steps[s].loss, expected.steps[s].loss) << "step " << s + 1;
    EXPECT_EQ(actual.steps[s].gradient_norm, expected.steps[s].gradient_norm) << "step " << s + 1;
    EXPECT_EQ(actual.steps[s].skipped, expected.steps[s].skipped) << "step " << s + 1;
  }
  ASSERT_EQ(actual.state.size(), expected.state.size());
  for (std::size_t p = 0; p < actual.state.size(); ++p) {
    if (expected.state[p].master.empty()) continue;
    EXPECT_TRUE(actual.values[p] == expected.values[p]) << "parameter " << p;
    EXPECT_TRUE(actual.state[p].master == expected.state[p].master) << "parameter " << p;
    EXPECT_TRUE(actual.state[p].exp_avg == expected.state[p].exp_avg) << "parameter " << p;
    EXPECT_TRUE(actual.state[p].exp_avg_sq == expected.state[p].exp_avg_sq) << "parameter " << p;
  }
}

/// Each parameter must equal its master weights, rounded to its type. A frozen parameter must still
/// have the values that this rank began with.
void expect_published(const Training& training, Rank rank, const Outcome& outcome) {
  Model expected(training.tensors, false, rank);
  for (std::size_t p = 0; p < training.tensors.size(); ++p) {
    expected.set(p, outcome.state[p].master);
    EXPECT_TRUE(outcome.values[p] == expected.values(p)) << "parameter " << p << ", rank " << rank;
  }
}

struct Interruption {};

/// Every rank starts from different weights, and on odd ranks they lie in memory with gaps. Checks
/// that all ranks end with the same outcome, and returns it.
Outcome train(const Training& training) {
  std::vector<Outcome> outcomes(training.ranks);
  run_ranks(training.ranks, {.replicas = training.replicas}, [&](Job& job) {
    const Rank rank = job.rank();
    job.set_batching({.microbatches = training.microbatches});
    Model model(training.tensors, rank % 2 == 1, rank);
    ReplicaOptimizer optimizer(job, job.group("dp"), model.parameters(), training.adam,
                               training.options);
    const auto body = [&](Step& step) {
      const bool now = step.number() % 3 != 0 && (step.number() + rank) % 2 == 0;
      backward(
          training, model, optimizer, step,
          training.finish == Finish::always || (training.finish == Finish::erratically && now));
      if (training.before_step) training.before_step(job, step, optimizer);
      const StepResult result = optimizer.step(step);
      if (training.after_step) training.after_step(job, step, optimizer);
      step.on_commit([&, result] { outcomes[rank].steps.push_back(result); });
    };
    try {
      job.run(training.steps, body);
    } catch (const Interruption&) {
      job.run(training.steps, body);
    }
    collect(job, model, optimizer, outcomes[rank]);
    expect_published(training, rank, outcomes[rank]);
  });
  for (const Outcome& outcome : outcomes) expect_identical(outcome, outcomes[0]);
  return outcomes[0];
}

/// The largest difference, as a fraction of the largest expected value.
double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  if (actual.size() != expected.size()) return infinity;
  float error = 0;
  float scale = std::numeric_limits<float>::min();
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (std::isnan(actual[i])) return infinity;
    error = std::max(error, std::fabs(actual[i] - expected[i]));
    scale = std::max(scale, std::fabs(expected[i]));
  }
  return error / scale;
}

void expect_close(const Outcome& actual, const Outcome& serial) {
  ASSERT_EQ(actual.steps.size(), serial.steps.size());
  for (std::size_t s = 0; s < actual.steps.size(); ++s) {
    const StepResult& step = serial.steps[s];
    EXPECT_DOUBLE_EQ(actual.steps[s].loss, step.loss) << "step " << s + 1;
    EXPECT_DOUBLE_EQ(actual.steps[s].lr, step.lr) << "step " << s + 1;
    EXPECT_EQ(actual.steps[s].skipped, step.skipped) << "step " << s + 1;
    if (step.skipped) {
      EXPECT_EQ(actual.steps[s].gradient_norm, infinity) << "step " << s + 1;
    } else {
      EXPECT_NEAR(actual.steps[s].gradient_norm, step.gradient_norm, 1e-6 * step.gradient_norm);
    }
  }
  ASSERT_EQ(actual.state.size(), serial.state.size());
  for (std::size_t p = 0; p < serial.state.size(); ++p) {
    SCOPED_TRACE(testing::Message() << "parameter " << p);
    EXPECT_LT(relative_error(actual.state[p].master, serial.state[p].master), 1e-5);
    EXPECT_LT(relative_error(actual.state[p].exp_avg, serial.state[p].exp_avg), 1e-5);
    EXPECT_LT(relative_error(actual.state[p].exp_avg_sq, serial.state[p].exp_avg_sq), 1e-5);
  }
}

void expect_serial_result(const Training& t, const std::vector<int>& skipped = {}) {
  expect_close(train(t), serial_adamw(t.tensors, t.adam, t.microbatches, t.steps, skipped));
}

TEST(ReplicaOptimizer, MatchesSerialAdamWForAnyRanksAndCopies) {
  for (const auto& [ranks, replicas] : {std::pair{1, 2}, {2, 2}, {2, 1}, {3, 2}, {3, 3}, {5, 3}}) {
    SCOPED_TRACE(testing::Message() << ranks << " ranks, " << replicas << " copies");
    expect_serial_result({.ranks = ranks, .replicas = replicas});
  }
}

TEST(ReplicaOptimizer, MatchesSerialAdamWInExactMode) {
  expect_serial_result({.options = {.exact = true}});
}

TEST(ReplicaOptimizer, MatchesSerialAdamWWhenNothingIsClipped) {
  expect_serial_result({.tensors = {{.count = 3000}, {.count = 99}}, .adam = {.epsilon = 1e-3}});
  expect_serial_result({.tensors = {{.count = 3000, .type = bf16}, {.count = 99, .type = bf16}},
                        .adam = {.epsilon = 1e-3, .clip_norm = 1e6}});
}

TEST(ReplicaOptimizer, ExactModeGivesTheSameBitsOnAnyNumberOfRanks) {
  const std::vector<Tensor> fewer_granules_than_ranks = {{.count = 1030}, {.count = 5}};
  for (const auto& tensors : {mixed_tensors(), fewer_granules_than_ranks}) {
    Training training{.ranks = 1, .tensors = tensors, .options = {.exact = true}};
    const Outcome alone = train(training);
    for (const int ranks : {2, 3, 5}) {
      SCOPED_TRACE(testing::Message() << ranks << " ranks");
      training.ranks = ranks;
      expect_identical(train(training), alone);
    }
  }
}

TEST(ReplicaOptimizer, FinishChangesNoBit) {
  // With five ranks, one has no microbatch and so never calls finish().
  for (const int ranks : {2, 5}) {
    const Outcome plain = train({.ranks = ranks});
    expect_identical(train({.ranks = ranks, .finish = Finish::always}), plain);
    expect_identical(train({.ranks = ranks, .finish = Finish::erratically}), plain);
  }
}

/// Spoils one element of one microbatch's gradient in each of steps 1 and 4.
auto spoil_with(float value) {
  return [value](MicrobatchId id, std::size_t parameter, std::vector<float>& gradient) {
    if ((id == 2 && parameter == 0) || (id == 12 && parameter == 6)) gradient.back() = value;
  };
}

TEST(ReplicaOptimizer, AllSkipAStepWithANonFiniteGradient) {
  for (const bool exact : {false, true}) {
    for (const float value : {-infinity, std::numeric_limits<float>::quiet_NaN()}) {
      expect_serial_result({.options = {.exact = exact}, .tamper = spoil_with(value)}, {1, 4});
    }
  }
}

TEST(ReplicaOptimizer, ExactModeSkipsRatherThanWraps) {
  // Four microbatches allow terms below 2^20 / 4.
  const OptimizerOptions exact{.exact = true};
  expect_serial_result({.options = exact, .tamper = spoil_with(0x1p18F)}, {1, 4});

  const float largest = std::nextafter(0x1p18F, 0.0F);
  const Outcome outcome =
      train({.steps = 1,
             .tensors = {{.count = 1}},
             .options = exact,
             .tamper = [&](auto, auto, auto& gradient) { gradient = {largest}; }});
  EXPECT_EQ(outcome.steps.at(0).gradient_norm, largest);
}

TEST(ReplicaOptimizer, LossScaleHalvesOnOverflowAndGrowsAgain) {
  for (const bool exact : {false, true}) {
    std::vector<double> scales;
    const auto note_scale = [&](Job& job, Step&, ReplicaOptimizer& optimizer) {
      if (job.rank() == 1) scales.push_back(optimizer.loss_scale());
    };
    // Scaled terms would be too large for exact mode, if it did not unscale them first.
    expect_serial_result(
        {.steps = 9,
         .options = {.exact = exact, .loss_scaling = {{.initial = 0x1p30, .growth_interval = 2}}},
         .tamper = spoil_with(infinity),
         .after_step = note_scale},
        {1, 4});
    EXPECT_EQ(scales, (std::vector{0x1p30, 0x1p29, 0x1p29, 0x1p30, 0x1p29, 0x1p29, 0x1p30, 0x1p30,
                                   0x1p31}));
  }
}

TEST(ReplicaOptimizer, ForgetsAnAbortedAttempt) {
  const Outcome undisturbed = train({});
  for (const bool throws : {false, true}) {
    for (const auto hook : {&Training::before_step, &Training::after_step}) {
      for (const int number : {1, 3}) {
        std::atomic<bool> fired = false;
        Training training{.finish = Finish::always};
        training.*hook = [&](Job& job, Step& step, ReplicaOptimizer&) {
          if (step.number() != number || job.rank() != 1 || fired.exchange(true)) return;
          if (throws) throw Interruption();
          job.abort("a test");
        };
        expect_identical(train(training), undisturbed);
        EXPECT_TRUE(fired);
      }
    }
  }
}

TEST(ReplicaOptimizer, TwoOptimizersShareAJobAndAGroup) {
  const Training first{.ranks = 5, .options = {.name = "first", .bucket_bytes = 1}};
  const Training second{.tensors = {{.count = 2000}, {.count = 2000}, {.count = 2000}},
                        .adam = {.lr = 0.01, .epsilon = 1e-3},
                        .options = {.name = "second", .exact = true, .bucket_bytes = 1}};
  run_ranks(first.ranks, {}, [&](Job& job) {
    job.set_batching({.microbatches = first.microbatches});
    Model models[] = {Model(first.tensors), Model(second.tensors)};
    ReplicaOptimizer a(job, job.group("dp"), models[0].parameters(), first.adam, first.options);
    ReplicaOptimizer b(job, job.group("dp"), models[1].parameters(), second.adam, second.options);
    Outcome outcomes[2];
    job.run(first.steps, [&](Step& step) {
      backward(second, models[1], b, step, true);
      backward(first, models[0], a, step, true);
      outcomes[0].steps.push_back(a.step(step));
      outcomes[1].steps.push_back(b.step(step));
    });
    collect(job, models[0], a, outcomes[0]);
    collect(job, models[1], b, outcomes[1]);
    expect_close(outcomes[0], serial_adamw(first.tensors, first.adam, 4, first.steps));
    expect_close(outcomes[1], serial_adamw(second.tensors, second.adam, 4, first.steps));
  });
}

}  // namespace
}  // namespace regroup::test
