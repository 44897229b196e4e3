#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>

#include "tests/support/thread_job.hpp"
#include "tests/support/thrown.hpp"
#include "tests/unit/optimizer/model.hpp"

namespace regroup::test {
namespace {

using Floats = std::vector<float>;

// Parameters of every kind. Each has 1,500 elements on a rank, and the same mean gradient in all.
constexpr std::size_t elements = 1500;
enum Kind : std::size_t { repeated, split, tied, expert, split_expert, kinds };

float mean_gradient(std::size_t kind, const Coordinates& at) {
  const int part = kind == split ? at.tp : kind == split_expert ? at.expert_tp : 0;
  const int model_part = kind == tied ? 0 : at.pp * 4 + (kind >= expert ? at.ep : 0);
  return static_cast<float>(1 + kind + 5 * part + 10 * model_part);
}

double whole_model_norm(const MeshShape& shape) {
  double squares = std::pow(mean_gradient(tied, {}), 2);
  for (int i = 0; i < shape.pp * shape.ep * shape.tp; ++i) {
    const int tp = i % shape.tp;
    const Coordinates at{
        .tp = tp, .pp = i / (shape.tp * shape.ep), .expert_tp = tp, .ep = i / shape.tp % shape.ep};
    const auto add = [&](Kind kind) { squares += std::pow(mean_gradient(kind, at), 2); };
    if (tp == 0 && at.ep == 0) add(repeated);
    if (at.ep == 0) add(split);
    if (tp == 0) add(expert);
    add(split_expert);
  }
  return std::sqrt(squares * elements);
}

/// Each cp rank has an equal part of a microbatch, and an expert gets a term from each source.
void backward(Job& job, ReplicaOptimizer& optimizer, Step& step) {
  const Mesh mesh = job.mesh();
  const Coordinates at = mesh.coordinates(job.rank());
  const auto cp = static_cast<float>(mesh.shape().cp);
  const auto add = [&](Kind kind) {
    optimizer.accumulate(step, kind, Floats(elements, mean_gradient(kind, at) / cp));
  };
  for (const MicrobatchId id : step.microbatches()) {
    std::vector<MicrobatchId> sources(mesh.shape().ep);
    job.group("ep").all_gather({&id, 1}, sources);
    for (const MicrobatchId source : sources) {
      if (source == no_microbatch) continue;
      add(expert);
      add(split_expert);
    }
    if (id == no_microbatch) continue;
    for (const Kind kind : {repeated, split, tied}) add(kind);
    if (at.tp == 0 && mesh.is_last_stage(job.rank())) optimizer.add_loss(step, 3 / cp);
  }
}

void expect_counts_each_parameter_once(int ranks, const MeshShape& shape, bool exact) {
  run_ranks(ranks, {}, [&](Job& job) {
    job.set_mesh(shape);
    job.set_batching({.microbatches = 3});
    const Coordinates at = job.mesh().coordinates(job.rank());
    Model model({{.count = elements},
                 {.count = elements, .tensor_parallel = true},
                 {.count = elements, .shared = at.pp != 0},
                 {.count = elements, .expert = true},
                 {.count = elements, .expert = true, .tensor_parallel = true}});
    ReplicaOptimizer optimizer(job, job.group("dp-cp"), model.parameters(), {.beta1 = 0},
                               {.exact = exact, .bucket_bytes = 1});
    job.run(3, [&](Step& step) {
      backward(job, optimizer, step);
      // With tp or pp, the last rank does not count the tied parameter in the norm. An infinite
      // gradient there must skip the step all the same.
      if (step.number() == 2 && job.rank() == ranks - 1) {
        optimizer.accumulate(step, tied, Floats(elements, std::numeric_limits<float>::infinity()));
      }
      if (job.rank() % 3 == 0) {
        for (std::size_t kind = 0; kind < kinds; ++kind) optimizer.finish(step, kind);
      }
      const StepResult result = optimizer.step(step);
      EXPECT_EQ(result.loss, 3);
      EXPECT_EQ(result.skipped, step.number() == 2);
      if (!result.skipped) {
        EXPECT_DOUBLE_EQ(result.gradient_norm, whole_model_norm(shape));
      }
    });
    job.once([&] {
      for (std::size_t kind = 0; kind < kinds; ++kind) {
        const ParameterState state = optimizer.gather(kind);
        EXPECT_FLOAT_EQ(state.exp_avg.front(), mean_gradient(kind, at));
        EXPECT_FLOAT_EQ(state.exp_avg.back(), mean_gradient(kind, at));
        EXPECT_TRUE(state.master == model.values(kind));
      }
    });
  });
}

TEST(OptimizerOnAMesh, TensorAndPipeline) {
  expect_counts_each_parameter_once(4, {.tp = 2, .pp = 2}, false);
  expect_counts_each_parameter_once(8, {.tp = 2, .pp = 2, .order = "pp-dp-tp"}, true);
}

TEST(OptimizerOnAMesh, Experts) {
  expect_counts_each_parameter_once(6, {.ep = 2}, true);
  expect_counts_each_parameter_once(8, {.tp = 2, .ep = 2, .pp = 2}, false);
}

TEST(OptimizerOnAMesh, Context) {
  expect_counts_each_parameter_once(4, {.cp = 2}, false);
  expect_counts_each_parameter_once(4, {.cp = 2, .ep = 4}, true);
}

TEST(OptimizerOnAMesh, AStageMayHaveNoParametersOfAKind) {
  run_ranks(6, {}, [](Job& job) {
    job.set_mesh({.pp = 3});
    job.set_batching({.microbatches = 2});
    const int stage = job.mesh().coordinates(job.rank()).pp;
    Model model(std::vector<Tensor>(stage == 2 ? 0 : 1, {.count = 8, .expert = stage == 1}));
    ReplicaOptimizer optimizer(job, job.group("dp"), model.parameters(), {});
    job.run(2, [&](Step& step) {
      optimizer.accumulate(step, Floats(stage == 2 ? 0 : 8, 1));
      EXPECT_EQ(optimizer.step(step).gradient_norm, 4);
    });
  });
}

TEST(OptimizerInterface, TakesFlatGradientsInTheOrderOfDeclaration) {
  run_ranks(1, {}, [](Job& job) {
    Model model({{.count = 1, .expert = true}, {.count = 5, .frozen = true}, {.count = 2}});
    ReplicaOptimizer first(job, job.world(), model.parameters(), {.beta1 = 0});
    ReplicaOptimizer optimizer = std::move(first);
    job.run(1, [&](Step& step) {
      optimizer.accumulate(step, std::array{BFloat16(1), BFloat16(2), BFloat16(3)});
      optimizer.accumulate(step, Floats{10, 20, 30});
      optimizer.step(step);
    });
    job.once([&] {
      EXPECT_EQ(optimizer.gather(0).exp_avg, Floats{11});
      EXPECT_EQ(optimizer.gather(2).exp_avg, (Floats{22, 33}));
    });
  });
}

TEST(OptimizerInterface, AStepNeedNotUseIt) {
  run_ranks(3, {}, [](Job& job) {
    job.set_batching({.microbatches = 3});
    Model model(std::vector<Tensor>{{.count = 3000}});
    ReplicaOptimizer optimizer(job, job.group("dp"), model.parameters(), {});
    const Floats start = model.values(0);
    job.run(1, [](Step&) {});
    job.run(2, [&](Step& step) { optimizer.add_loss(step, 1); });
    job.run(3, [&](Step& step) {
      optimizer.accumulate(step, Floats(3000, 1));
      if (job.rank() == 1) step.skip("a test");
    });
    EXPECT_TRUE(model.values(0) == start);
    job.run(4, [&](Step& step) {
      optimizer.add_loss(step, std::numeric_limits<double>::quiet_NaN());
      const StepResult result = optimizer.step(step);
      EXPECT_EQ(result.gradient_norm, 0);
      EXPECT_TRUE(std::isnan(result.loss));
      EXPECT_FALSE(result.skipped);
    });
  });
}

TEST(OptimizerInterface, RefusesToAccumulateOverSeveralSteps) {
  run_ranks(1, {}, [](Job& job) {
    Floats weights(4, 1);
    ReplicaOptimizer optimizer(job, job.world(), {{"weights", weights}}, {});
    const auto every_other = [&](Step& step) {
      optimizer.accumulate(step, Floats(4, 1));
      if (step.number() % 2 == 0) optimizer.step(step);
    };
    EXPECT_TRUE(refused([&] { job.run(4, every_other); }, "step 1 accumulated gradients"));
    EXPECT_EQ(job.step(), 1);
  });
}

TEST(OptimizerInterface, RefusesBadDeclarations) {
  run_ranks(2, {}, [](Job& job) {
    Floats memory(6);
    std::vector<double> doubles(6);
    const Parameter good{"w", memory};
    const auto declare = [&](const std::vector<Parameter>& parameters, const AdamW& adam = {},
                             const OptimizerOptions& options = {}, const char* group = "dp") {
      return [=, &job] { ReplicaOptimizer(job, job.group(group), parameters, adam, options); };
    };
    EXPECT_TRUE(refused(declare({{"", memory}}), "name of parameter 0"));
    EXPECT_TRUE(refused(declare({good, {"w", {}}}), "two parameters are named w"));
    EXPECT_TRUE(refused(declare({{"w", doubles}}), "w is float64"));
    EXPECT_TRUE(refused(declare({{"w", {nullptr, 1, DataType::float32}}}), "no memory"));
    EXPECT_TRUE(refused(declare({{"w", memory, {2, 2}}}), "6 elements, but shape 2x2"));
    EXPECT_TRUE(refused(declare({{"w", memory, {6, SIZE_MAX, SIZE_MAX}}}), "but shape"));
    EXPECT_TRUE(refused(declare({{"w", memory, {}, 1}}), "group 1"));
    EXPECT_TRUE(refused(declare({good, {"v", Buffer(memory).slice(5, 1)}}), "w and v overlap"));
    EXPECT_TRUE(refused(declare({good}, {.lr = std::nan("")}), "lr must be"));
    EXPECT_TRUE(refused(declare({good}, {.beta2 = 1}), "beta2"));
    EXPECT_TRUE(refused(declare({good}, {.epsilon = 0}), "epsilon"));
    EXPECT_TRUE(refused(declare({good}, {.clip_norm = -1}), "clip_norm"));
    EXPECT_TRUE(refused(declare({good}, {}, {.fraction_bits = 64}), "fraction_bits"));
    EXPECT_TRUE(refused(declare({good}, {}, {.loss_scaling = {{.initial = 0}}}), "loss scale"));
    EXPECT_TRUE(refused(declare({good}, {}, {}, "tp"), "\"dp-cp\""));

    const ReplicaOptimizer optimizer(job, job.group("dp"), {good}, {});
    EXPECT_TRUE(refused(declare({good}), "optimizer/"));
    job.run(1, [](Step&) {});
  });
}

TEST(OptimizerInterface, RefusesMisuseAndGoesOn) {
  run_ranks(1, {}, [](Job& job) {
    Model model({{.count = 1}, {.count = 1, .frozen = true}, {.count = 1}});
    double factor = 1;
    ReplicaOptimizer optimizer(job, job.group("dp"), model.parameters(),
                               {.schedule = [&](auto) { return factor; }}, {.exact = true});
    EXPECT_TRUE(refused([&] { optimizer.gather(0); }, "before the job has started"));
    job.run(1, [&](Step& step) {
      const Floats one = {1};
      const auto accumulate = [&](std::size_t parameter, ConstBuffer gradient) {
        return [&, parameter, gradient] { optimizer.accumulate(step, parameter, gradient); };
      };
      EXPECT_TRUE(refused(accumulate(3, one), "no parameter 3"));
      EXPECT_TRUE(refused(accumulate(1, one), "w1 is frozen"));
      EXPECT_TRUE(refused(accumulate(0, Floats(2)), "its gradient has 2"));
      EXPECT_TRUE(refused(accumulate(0, std::array{1.0}), "not float64"));
      EXPECT_TRUE(refused([&] { optimizer.accumulate(step, Floats(3)); }, "have 2 elements"));

      for (int term = 0; term < 4; ++term) accumulate(0, one)();
      optimizer.finish(step, 1);
      EXPECT_TRUE(refused(accumulate(0, one), "4 for each microbatch"));
      optimizer.finish(step, 2);
      EXPECT_TRUE(refused(accumulate(2, one), "after finish()"));

      factor = -1;
      EXPECT_TRUE(refused([&] { optimizer.step(step); }, "the schedule gave -1"));
      factor = 1;
      EXPECT_EQ(optimizer.step(step).gradient_norm, 4);
      EXPECT_TRUE(refused([&] { optimizer.step(step); }, "step() after"));
      EXPECT_TRUE(refused([&] { optimizer.add_loss(step, 1); }, "add_loss() after"));
    });
    EXPECT_TRUE(refused([&] { optimizer.gather(1); }, "frozen"));
  });
}

TEST(OptimizerInterface, AFaultEndsTheStepAtItsNextGradient) {
  run_ranks(1, {}, [](Job& job) {
    Floats weights(4, 1);
    ReplicaOptimizer optimizer(job, job.world(), {{"weights", weights}}, {});
    std::vector<Generation> accumulated_in;
    job.run(1, [&](Step& step) {
      if (job.generation() == 0) job.abort("a test");
      optimizer.accumulate(step, Floats(4, 1));
      accumulated_in.push_back(job.generation());
      optimizer.step(step);
    });
    EXPECT_EQ(accumulated_in, std::vector<Generation>{1});
  });
}

TEST(Schedule, WarmsUpThenFallsAlongACosine) {
  const Schedule schedule = warm_up_then_cosine(4, 10, 0.2);
  EXPECT_EQ(schedule(1), 0.25);
  EXPECT_EQ(schedule(4), 1);
  EXPECT_DOUBLE_EQ(schedule(6), 0.8);
  EXPECT_EQ(schedule(10), 0.2);
  EXPECT_EQ(schedule(1000), 0.2);
  EXPECT_EQ(warm_up_then_cosine(0, 1)(1), 0.1);
  EXPECT_EQ(warm_up_then_cosine(3, 3)(3), 1);
  EXPECT_TRUE(refused([] { warm_up_then_cosine(-1, 5); }, "-1 of 5"));
  EXPECT_TRUE(refused([] { warm_up_then_cosine(1, 5, 2); }, "floor"));
}

}  // namespace
}  // namespace regroup::test
