// State and the optimizer on the device, in a job of one member.

#include <limits>

#include "regroup/gradient_reducer.hpp"
#include "regroup/regroup.hpp"
#include "tests/gpu/fixture.hpp"
#include "tests/unit/kernels/samples.hpp"

namespace regroup::test {
namespace {

using Floats = std::vector<float>;

class GpuState : public NeedsDevice {
 protected:
  /// `values` themselves, or a copy on the device.
  Buffer upload(Buffer values, bool on_device = true) {
    if (!on_device) return values;
    const Buffer copy = arrays_.emplace_back(values.count(), values.type()).buffer();
    cuda::copy(values, copy);
    return copy;
  }

  /// Trains two parameters in separate allocations for four steps, of which the second overflows.
  /// Returns the gradient norm of each step, followed by the parameters.
  Floats train(bool on_device, bool exact) {
    Floats wide(1500, 0.5F);
    std::vector<BFloat16> narrow(7, BFloat16(-2));
    const std::array values{upload(wide, on_device), upload(narrow, on_device)};
    Job job = Job::join({});
    ReplicaOptimizer optimizer(job, job.world(), {{"wide", values[0]}, {"narrow", values[1]}},
                               {.lr = 0.1, .clip_norm = 1},
                               {.exact = exact, .loss_scaling = LossScaling{}});
    Floats history;
    Random random(3);
    job.run(4, [&](Step& step) {
      Floats gradient(wide.size());
      for (float& term : gradient) term = static_cast<float>(random.number(8, 16));
      if (step.number() == 2) gradient.back() = std::numeric_limits<float>::infinity();
      const Buffer terms = upload(gradient, on_device);
      optimizer.accumulate(step, 0, terms);
      if (step.number() != 3) optimizer.accumulate(step, 1, terms.slice(1, narrow.size()));
      const StepResult result = optimizer.step(step);
      EXPECT_EQ(result.skipped, step.number() == 2);
      history.push_back(static_cast<float>(result.gradient_norm));
    });
    cuda::copy(values[0], wide);
    cuda::copy(values[1], narrow);
    history.insert(history.end(), wide.begin(), wide.end());
    for (const BFloat16 value : narrow) history.push_back(static_cast<float>(value));
    return history;
  }

 private:
  std::vector<cuda::Array> arrays_;
};

TEST_F(GpuState, TheOptimizerSkipsAndUpdatesAsOnTheHost) {
  for (const bool exact : {false, true}) {
    EXPECT_TRUE(same_bits(train(true, exact), train(false, exact))) << "exact: " << exact;
  }
}

TEST_F(GpuState, FixedPointSumsAreThoseOfTheHost) {
  const detail::FixedPointFormat format(Mesh(1, {}), 4, 1, 40, 1);
  for (const float last : {0.1F, 0x1p20F}) {
    Floats terms{1.5F, -3e-9F, last};
    std::vector<std::int64_t> expected(terms.size(), 7);
    std::vector<std::int64_t> actual = expected;
    const Buffer sums = upload(actual);
    EXPECT_EQ(format.accumulate(upload(terms), sums), last < 1);
    EXPECT_EQ(format.accumulate(terms, expected), last < 1);
    cuda::copy(sums, actual);
    EXPECT_EQ(actual, expected);
  }
}

TEST_F(GpuState, TheOptimizerRefusesAMixOfHostAndDeviceBuffers) {
  Floats host(4);
  const Buffer device = upload(host);
  Job job = Job::join({});
  EXPECT_THROW(ReplicaOptimizer(job, job.world(), {{"a", device}, {"b", host}}, {}), UsageError);
  ReplicaOptimizer optimizer(job, job.world(), {{"a", device}}, {});
  job.run(1, [&](Step& step) {
    EXPECT_THROW(optimizer.accumulate(step, 0, host), UsageError);
    optimizer.accumulate(step, 0, device);
    EXPECT_FALSE(optimizer.step(step).skipped);
  });
}

TEST_F(GpuState, AnAbortRestoresWhatTheStepChanged) {
  for (const Protection protection : {Protection::rewound, Protection::per_rank}) {
    std::array<std::int64_t, 1> cursor{0};
    const Buffer on_device = upload(cursor);
    Job job = Job::join({});
    const Registration kept = job.protect("cursor", on_device, protection, job.world());
    job.run(3, [&](Step& step) {
      cuda::copy(on_device, cursor);
      ++cursor[0];
      cuda::copy(cursor, on_device);
      if (step.number() == 2 && job.generation() == 0) job.abort("a test");
    });
    cuda::copy(on_device, cursor);
    EXPECT_EQ(job.generation(), 1);
    EXPECT_EQ(cursor[0], 3);
  }
}

}  // namespace
}  // namespace regroup::test
