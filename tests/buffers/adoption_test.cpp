#include <gmock/gmock.h>
#include <malloc.h>
#include <sys/mman.h>

#include <atomic>

#include "tests/buffers/trainer.hpp"
#include "tests/support/thread_job.hpp"

namespace {
thread_local std::size_t mapped_bytes = 0;
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" decltype(::mmap) __real_mmap;
extern "C" void* __wrap_mmap(void* at, std::size_t bytes, int access, int flags, int fd,
                             off_t offset) {
  if ((flags & MAP_ANONYMOUS) != 0) mapped_bytes += bytes;
  return __real_mmap(at, bytes, access, flags, fd, offset);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

namespace regroup::test {
namespace {

using enum DataType;
using testing::HasSubstr;
using testing::ThrowsMessage;

/// Trains for five steps, expects the same result on every rank, and returns that result.
std::string train(int ranks, const std::function<Variant(Rank)>& variant_of, int replicas = 2) {
  std::vector<std::string> results(ranks);
  run_ranks(ranks, {.replicas = replicas, .compare_every = 2}, [&](Job& job) {
    Trainer trainer(job, variant_of(job.rank()));
    job.run(5, [&](Step& step) { trainer.compute(step); });
    job.once([&] { results[job.rank()] = trainer.result(); });
    EXPECT_EQ(job.generation(), 0);
  });
  EXPECT_EQ(std::ranges::count(results, results.front()), ranks);
  return results.front();
}

TEST(Adoption, ChangesNoBitInAnyLayout) {
  const std::string expected = train(1, [](Rank) { return Variant{}; });
  int turn = 0;
  for (const Layout layout :
       {Layout::none, Layout::flat, Layout::buckets, Layout::both, Layout::experts}) {
    for (const int options : {0, 1, 2, 3}) {
      const Variant variant{layout, (options & 1) != 0, (options & 2) != 0};
      const int ranks = std::array{1, 3, 4, 7, 2}[turn % 5];  // 7 is more than the microbatches.
      EXPECT_TRUE(train(
                      ranks, [&](Rank) { return variant; }, 1 + turn++ % 3) == expected)
          << "layout " << static_cast<int>(layout) << ", options " << options;
    }
  }
}

TEST(Adoption, RanksMayLayTheirMemoryOutDifferently) {
  const auto variant_of = [](Rank rank) {
    return Variant{std::array{Layout::buckets, Layout::both, Layout::experts}[rank]};
  };
  EXPECT_TRUE(train(3, variant_of) == train(1, [](Rank) { return Variant{}; }));
}

/// What each of three ranks allocates for each element of a bfloat16 parameter, in two steps.
double bytes_per_element(bool adopts, OptimizerOptions options) {
  constexpr std::size_t count = 3 << 19;
  std::atomic<std::size_t> total = 0;
  run_ranks(3, {.checkpoint_memory = 0}, [&](Job& job) {
    std::vector<BFloat16> weights(count);
    std::vector<float> gradient(count);
    job.set_batching({.microbatches = 3});
    const auto heap = [] { return ::mallinfo2().uordblks + ::mallinfo2().hblkhd; };
    job.once([] {});
    const std::size_t before = mapped_bytes + heap() / 3;
    job.once([] {});

    ReplicaOptimizer optimizer(
        job, job.group("dp"),
        {{.name = "w", .values = weights, .gradient = adopts ? Buffer(gradient) : Buffer()}},
        {.lr = 1}, options);
    job.run(2, [&](Step& step) {
      std::fill(gradient.begin(), gradient.end(), 1.0F);
      adopts ? optimizer.end_microbatch(step) : optimizer.accumulate(step, gradient);
      optimizer.step(step);
    });
    total += mapped_bytes + heap() / 3 - before;
    job.once([] {});
    EXPECT_NEAR(static_cast<float>(weights.back()), -2, 0.02);
  });
  return static_cast<double>(total) / 3 / count;
}

TEST(Adoption, AllocatesTheStateAndNothingElse) {
  constexpr double held = 2.0 / 3;
  constexpr double slack = 0.2;
  EXPECT_NEAR(bytes_per_element(false, {}), 4 + 12 * held, slack);
  EXPECT_NEAR(bytes_per_element(true, {}), 12 * held, slack);
  EXPECT_NEAR(bytes_per_element(true, {.masters_in_parameters = true}), (8 + 17.0 / 8) * held,
              slack);
  EXPECT_NEAR(bytes_per_element(true, {.exact = true}), 8 + 12 * held, slack);
}

TEST(Adoption, ReducesInTheTrainersOwnBuffer) {
  run_ranks(2, {}, [](Job& job) {
    std::vector<float> weights(3000);
    std::vector<float> gradient(3000);
    ReplicaOptimizer optimizer(job, job.group("dp"),
                               {{.name = "w", .values = weights, .gradient = gradient}}, {});
    job.run(1, [&](Step& step) {
      std::fill(gradient.begin(), gradient.end(), 1.0F + static_cast<float>(job.rank()));
      optimizer.step(step);
      EXPECT_THAT(gradient, testing::Each(3.0F));
    });
  });
}

TEST(Adoption, SkipsAStepWhoseGradientOverflows) {
  run_ranks(3, {}, [](Job& job) {
    std::vector weights(3000, BFloat16(1));
    std::vector<BFloat16> gradient(3000);
    ReplicaOptimizer optimizer(job, job.group("dp"),
                               {{.name = "w", .values = weights, .gradient = gradient}}, {.lr = 1},
                               {.masters_in_parameters = true});
    job.run(1, [&](Step& step) {
      std::fill(gradient.begin(), gradient.end(), BFloat16(1));
      gradient[2999] = BFloat16(2e38F);  // Only the sum is infinite.
      EXPECT_TRUE(optimizer.step(step).skipped);
    });
    for (const BFloat16 weight : weights) ASSERT_EQ(static_cast<float>(weight), 1);
  });
}

void expect_refused(const std::function<void()>& call, const std::string& why) {
  EXPECT_THAT(call, ThrowsMessage<UsageError>(HasSubstr(why)));
}

TEST(Adoption, RefusesBadGradientBuffersByName) {
  run_ranks(1, {}, [](Job& job) {
    std::vector<float> memory(40);
    const auto at = [&](std::size_t offset) { return Buffer(memory).slice(offset, 10); };
    const auto refuses = [&](Buffer gradient, const std::string& why) {
      const std::vector<Parameter> parameters{
          {.name = "a", .values = at(0), .gradient = at(20)},
          {.name = "b", .values = at(10), .gradient = gradient}};
      expect_refused([&] { ReplicaOptimizer(job, job.group("dp"), parameters, {}); }, why);
    };
    refuses({}, "a has a gradient buffer and b has none");
    refuses(at(30).slice(0, 9), "b has 10 elements, but its gradient has 9");
    refuses({at(30).data(), 10, bfloat16}, "the gradient of parameter b is bfloat16");
    refuses({nullptr, 10, float32}, "the gradient of parameter b has no memory");
    refuses({static_cast<char*>(at(29).data()) + 1, 10, float32}, "b is misaligned");
    refuses(at(30).on({}), "the gradient of parameter b lies apart");
    refuses(at(29), "the gradient of a and the gradient of b overlap");
    refuses(at(10), "parameter b and the gradient of b overlap");
  });
}

TEST(Adoption, RefusesCallsThatWouldLoseGradients) {
  run_ranks(1, {}, [](Job& job) {
    std::array<std::array<float, 4>, 3> memory{};
    job.set_batching({.microbatches = 2});
    ReplicaOptimizer adopting(job, job.group("dp"),
                              {{.name = "w", .values = memory[0], .gradient = memory[1]}}, {},
                              {.exact = true});
    ReplicaOptimizer plain(job, job.group("dp"), {{.name = "w", .values = memory[2]}}, {},
                           {.name = "plain"});
    job.run(1, [&](Step& step) {
      expect_refused([&] { plain.end_microbatch(step); }, "needs Parameter::gradient");
      expect_refused([&] { adopting.accumulate(step, memory[1]); }, "have gradient buffers");
      expect_refused([&] { adopting.accumulate(step, 0, memory[1]); }, "have gradient buffers");
      adopting.end_microbatch(step);
      expect_refused([&] { adopting.step(step); }, "parameter w has had 1 for 2");
      adopting.end_microbatch(step);
      EXPECT_FALSE(adopting.step(step).skipped);
    });
  });
}

/// Counters in two tensors that lie in reverse order, with a gap.
TEST(ShardedMemory, LivesInTheCallersTensorsAndIsRepairedThere) {
  run_ranks(3, {}, [](Job& job) {
    std::vector<std::int32_t> memory(15001, 7);
    const auto index_of = [](std::size_t element) {
      return element < 9000 ? 6001 + element : element - 9000;
    };
    const ShardedState state =
        job.shard("counts",
                  {.type = int32,
                   .count = 15000,
                   .memory = {Buffer(memory).slice(6001, 9000), Buffer(memory).slice(0, 6000)}},
                  job.world());
    job.run(4, [&](Step& step) {
      if (step.number() == 2 && job.rank() == 1 && job.generation() == 0)
        memory[index_of(9500)] = -1;
      step.on_update([&] {
        for (std::size_t copy = 0; copy < state.copies().size(); ++copy) {
          ShardedState::update({&state, 1}, copy, [](std::size_t offset, auto values) {
            auto* counts = static_cast<std::int32_t*>(values[0].data());
            for (std::size_t i = 0; i < values[0].count(); ++i) counts[i] += offset + i;
          });
        }
      });
    });
    EXPECT_EQ(job.generation(), 1);

    std::vector<std::int32_t> expected(memory.size(), 7);
    for (const Copy& copy : state.copies()) {
      for (std::size_t i = copy.offset; i < copy.offset + copy.values.count(); ++i) {
        expected[index_of(i)] += 4 * i;
      }
    }
    EXPECT_TRUE(memory == expected);
    const std::size_t first = state.copies()[1].offset;
    std::array<std::int32_t, 2> two{};
    state.read(1, first + 1, two);
    EXPECT_THAT(two, testing::ElementsAre(11 + 4 * first, 15 + 4 * first));
    expect_refused([&] { state.read(1, first + 4999, two); }, "not 2 elements from");
    expect_refused([&] { state.read(1, first, {two.data(), 2, float32}); }, "into int32");
  });
}

TEST(ShardedMemory, RefusesMemoryThatDoesNotFit) {
  run_ranks(1, {}, [](Job& job) {
    std::vector<float> memory(20);
    const Buffer half = Buffer(memory).slice(0, 5);
    const auto refuses = [&](Buffer second, const std::string& why) {
      const ShardedSpec spec{.count = 10, .memory = {half, second}};
      expect_refused([&] { static_cast<void>(job.shard("s", spec, job.world())); }, why);
    };
    refuses({&memory[5], 4}, "has 10 elements, but its memory 9");
    refuses({&memory[5], 6}, "has 10 elements, but its memory more");
    refuses({&memory[4], 5}, "overlaps itself");
    refuses({&memory[5], 5, float16}, "cannot lie in float16");
    refuses({nullptr, 5, float32}, "null or misaligned");
    refuses(Buffer(&memory[5], 5).on({}), "must all lie on the host");
    const ShardedSpec both{.count = 5, .initialize = [](std::size_t, Buffer) {}, .memory = {half}};
    expect_refused([&] { static_cast<void>(job.shard("s", both, job.world())); }, "no initialize");
  });
}

}  // namespace
}  // namespace regroup::test
