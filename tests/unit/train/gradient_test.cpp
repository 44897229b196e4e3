// Every layer's backward pass against central differences of its forward pass.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "tests/support/thread_job.hpp"
#include "train/experts.hpp"
#include "train/layers.hpp"
#include "train/model.hpp"

namespace train {
namespace {

constexpr Size toy{.name = "test", .context = 2, .width = 6, .hidden = 8, .blocks = 2, .tokens = 5};
constexpr std::string_view pangram = "the quick brown fox jumps over the lazy dog";

class Recorder final : public Sink {
 public:
  void add_loss(double value) override { loss += value; }
  void add_gradient(const Weight& weight, const Matrix& gradient) override {
    EXPECT_EQ(std::count(finished.begin(), finished.end(), weight.index), 0) << weight.whole.name;
    gradients.try_emplace(weight.index, weight.rows, weight.cols).first->second += gradient;
  }
  void finish(const Weight& weight) override { finished.push_back(weight.index); }

  double loss = 0;
  std::map<std::size_t, Matrix> gradients;
  std::vector<std::size_t> finished;
};

Matrix noise(std::size_t rows, std::size_t cols, std::uint64_t seed) {
  Matrix result(rows, cols);
  for (std::size_t i = 0; i < result.size(); ++i) result[i] = 2 * Random(seed).uniform(i) - 1;
  return result;
}

/// A layer on one rank, with a scalar objective: its loss, plus a fixed mix of its outputs.
class Probe {
 public:
  Probe(regroup::Job& job, const std::function<std::unique_ptr<Layer>(Weights&)>& make,
        std::size_t inputs)
      : input(noise(toy.tokens, inputs, 1)),
        groups_{job.group("tp"), job.group("ep"), job.group("pp")},
        layer_(make(weights)) {
    weights.initialize(2);
    // Gains of 1 and biases of 0 would hide a missing factor or term.
    for (const Weight& weight : weights.all()) {
      const Matrix offsets = noise(weight.rows, weight.cols, 3 + weight.index);
      for (std::size_t i = 0; i < offsets.size(); ++i) weight.values[i] += 0.3F * offsets[i];
    }
  }

  double objective() const {
    Recorder sink;
    Tape tape;
    const Matrix y = layer_->forward(input, {batch_, groups_, sink}, tape);
    const Matrix mix = mix_for(y);
    for (std::size_t i = 0; i < y.size(); ++i) sink.loss += double{y[i]} * mix[i];
    return sink.loss;
  }

  /// Returns the input's gradient.
  Matrix differentiate(Recorder& sink, bool last) const {
    Tape tape;
    const Matrix y = layer_->forward(input, {batch_, groups_, sink, last}, tape);
    return tape.backward(mix_for(y));
  }

  Weights weights;
  Matrix input;

 private:
  static Matrix mix_for(const Matrix& y) { return noise(y.rows(), y.cols(), 0); }

  Microbatch batch_ = sample(pangram, toy, 4, Axis{});
  Groups groups_;
  std::unique_ptr<Layer> layer_;
};

void expect_slopes(const Probe& probe, std::span<float> values, const Matrix& gradient,
                   const std::string& name) {
  constexpr float step = 2e-3F;
  ASSERT_EQ(gradient.size(), values.size()) << name;
  double steepest = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    const float original = values[i];
    values[i] = original + step;
    const double above = probe.objective();
    values[i] = original - step;
    const double below = probe.objective();
    values[i] = original;

    const double slope = (above - below) / (2 * step);
    ASSERT_NEAR(gradient[i], slope, 1e-3 + 5e-3 * std::abs(slope)) << name << '[' << i << ']';
    steepest = std::max(steepest, std::abs(slope));
  }
  EXPECT_GT(steepest, 5e-3) << name << " is too flat for the comparison to mean anything";
}

/// With no `inputs`, the layer reads only the microbatch.
void expect_gradients(const std::function<std::unique_ptr<Layer>(Weights&)>& make,
                      std::size_t inputs = toy.width) {
  regroup::test::run_ranks(1, {}, [&](regroup::Job& job) {
    Probe probe(job, make, inputs);
    Recorder sink;
    const Matrix dx = probe.differentiate(sink, false);
    if (inputs > 0) expect_slopes(probe, {probe.input.data(), probe.input.size()}, dx, "input");
    for (const Weight& weight : probe.weights.all()) {
      expect_slopes(probe, weight.values, sink.gradients[weight.index], weight.whole.name);
    }
  });
}

std::unique_ptr<Layer> make_model(Weights& weights) {
  return std::make_unique<Model>(weights, Settings{.size = toy, .experts = 2}, ModelCoordinates{});
}

TEST(Gradients, Embedding) {
  expect_gradients([](Weights& w) { return std::make_unique<Embedding>(w, "embedding", toy); }, 0);
}

TEST(Gradients, RmsNorm) {
  expect_gradients([](Weights& w) { return std::make_unique<RmsNorm>(w, "norm", toy.width); });
}

TEST(Gradients, Linear) {
  expect_gradients([](Weights& w) { return std::make_unique<Linear>(w, "linear", toy.width, 3); });
}

TEST(Gradients, Mlp) {
  expect_gradients([](Weights& w) { return std::make_unique<Mlp>(w, "mlp", toy); });
}

TEST(Gradients, Dropout) {
  expect_gradients([](Weights&) { return std::make_unique<Dropout>("dropout"); }, 40);
}

TEST(Gradients, Block) {
  expect_gradients([](Weights& w) {
    return std::make_unique<Block>(RmsNorm(w, "norm", toy.width),
                                   std::make_unique<Mlp>(w, "mlp", toy), Dropout("dropout"));
  });
}

TEST(Gradients, MixtureOfExperts) {
  expect_gradients(
      [](Weights& w) { return std::make_unique<MixtureOfExperts>(w, "moe", toy, 2, Axis{}); });
}

TEST(Gradients, CrossEntropy) {
  expect_gradients([](Weights&) { return std::make_unique<CrossEntropy>(toy.tokens); }, vocabulary);
}

TEST(Gradients, WholeModel) { expect_gradients(make_model, 0); }

TEST(Model, FinishesEachWeightInItsLastPassOnlyAndLastWeightFirst) {
  regroup::test::run_ranks(1, {}, [](regroup::Job& job) {
    const Probe probe(job, make_model, 0);
    Recorder sink;
    probe.differentiate(sink, false);
    EXPECT_TRUE(sink.finished.empty());

    probe.differentiate(sink, true);
    std::vector<std::size_t> descending(probe.weights.all().size());
    std::iota(descending.rbegin(), descending.rend(), 0);
    EXPECT_EQ(sink.finished, descending);
  });
}

}  // namespace
}  // namespace train
