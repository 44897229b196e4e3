// gpu_worker: runs every operation on device buffers, and compares each with a serial reference.
// gpu_worker stray: counts steps on the device, while a kernel of one rank reads a wild address.

#include <cstdio>
#include <stdexcept>

#include "regroup/regroup.hpp"
#include "src/device/device.hpp"
#include "tests/unit/collective/trial.hpp"

namespace regroup::test {
namespace {

void check(const Group& group, const Trial& trial) {
  Part part(trial, group.rank());
  const cuda::Array on_device(part.memory().size(), DataType::uint8);
  cuda::copy(part.memory(), on_device.buffer());
  part.work_in(on_device.buffer());
  part.run(group);
  cuda::copy(on_device.buffer(), part.memory());
  if (!part.correct()) throw std::runtime_error("wrong result of " + to_string(trial));
}

/// NCCL's own floating-point sums round in an order that no reference knows.
bool has_known_bits(const Trial& trial, const Options& options) {
  return options.ordered_reductions || trial.type >= DataType::int8 || trial.op == ReduceOp::min ||
         trial.op == ReduceOp::max;
}

void run_trials() {
  Job job = Job::join(Options::from_environment());
  cuda::choose_device(job.rank());
  const Group world = job.world();
  int trials = 0;
  // Sends and receives are tried both before the group has a communicator, and after.
  for (int turn = -1; turn < pattern_count; ++turn) {
    job.once([&] {
      for (int i = 0; i < 40; ++i) {
        constexpr std::array<std::size_t, 7> counts{1, 0, 2, 77, 1000, 3, 70001};
        const Trial trial{.pattern = turn < 0 ? Pattern::messages : static_cast<Pattern>(turn),
                          .size = world.size(),
                          .count = i < 7 ? counts.at(i) : counts.at(i % 6),
                          .type = static_cast<DataType>(i % 8),
                          .op = static_cast<ReduceOp>(i % 5),
                          .root = i / 3 % world.size(),
                          .in_place = i % 3 == 0,
                          .seed = static_cast<std::uint64_t>(i)};
        if (!has_known_bits(trial, job.options())) continue;
        check(world, trial);
        ++trials;
      }
    });
  }
  std::printf("%d trials were right in generation %u\n", trials, job.generation());
}

void stray() {
  Job job = Job::join(Options::from_environment());
  cuda::choose_device(job.rank());
  job.set_batching({.microbatches = 6});
  const Group world = job.world();
  const cuda::Array total(1, DataType::float32);
  const cuda::Array term(1, DataType::float32);
  auto* const sum = static_cast<float*>(total.buffer().data());
  const Registration kept = job.protect("total", total.buffer(), Protection::replicated, world);
  job.run(5, [&](Step& step) {
    const auto share = static_cast<float>(step.microbatches().size());
    cuda::copy({&share, 1}, term.buffer());
    world.all_reduce(term.buffer());
    if (job.generation() == 0 && job.rank() == 1 && step.number() == 3) {
      const ConstBuffer wild(nullptr, 1, DataType::float32);
      device::cuda_device.accumulate(wild.on({}), sum, kernels::Term::further);
    }
    step.on_update(
        [&] { device::cuda_device.accumulate(term.buffer(), sum, kernels::Term::further); });
  });
  float counted = 0;
  cuda::copy(total.buffer(), {&counted, 1});
  std::printf("counted %g microbatches on %d ranks\n", counted, job.world_size());
}

}  // namespace
}  // namespace regroup::test

int main(int argc, char** /*argv*/) {
  return regroup::guarded_main(argc > 1 ? regroup::test::stray : regroup::test::run_trials);
}
