// gpu_timing [LARGEST]: on several ranks, times all_reduce beside bare NCCL. On one, times the
// optimizer's passes beside a copy on the device. Each time is the median of five samples.

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <random>

#include "regroup/regroup.hpp"
#include "src/base/check.hpp"
#include "src/base/units.hpp"
#include "src/device/checksum_table.hpp"
#include "src/device/device.hpp"
#include "src/device/nccl_library.hpp"
#include "src/device/runtime.hpp"

namespace regroup {
namespace {

using device::cuda_device;
using device::NcclLibrary;
using Clock = std::chrono::steady_clock;

constexpr int calls_in_sample = 10;

struct Timing {
  double enqueue = 0;
  double total = 0;
};

Timing measure(const std::function<void()>& call, const std::function<void()>& synchronize_ranks) {
  const auto per_call = [](Clock::time_point start) {
    return std::chrono::duration<double, std::micro>(Clock::now() - start).count() /
           calls_in_sample;
  };
  call();
  std::array<Timing, 5> samples;
  for (Timing& sample : samples) {
    cuda::synchronize();
    synchronize_ranks();
    const auto start = Clock::now();
    for (int i = 0; i < calls_in_sample; ++i) call();
    sample.enqueue = per_call(start);
    // Spin: a sleep would add more error than the 2% difference that is being measured.
    while (!device::runtime::is_idle({})) continue;
    sample.total = per_call(start);
  }
  std::ranges::sort(samples, {}, &Timing::total);
  return samples[samples.size() / 2];
}

std::vector<float> typical_values(std::size_t count) {
  std::minstd_rand engine;
  std::uniform_real_distribution<float> uniform(0.001F, 0.1F);
  std::vector<float> values(count);
  for (float& value : values) value = uniform(engine);
  return values;
}

/// A communicator used as a program without Regroup would.
class BareCommunicator {
 public:
  BareCommunicator(const Group& group, bool blocking) {
    ncclUniqueId id = {};
    if (group.rank() == 0) wait_for(nccl_.ncclGetUniqueId(&id));
    group.broadcast(id.internal, 0);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = blocking ? 1 : 0;
    wait_for(nccl_.ncclCommInitRankConfig(&comm_, group.size(), id, group.rank(), &config));
  }
  BareCommunicator(const BareCommunicator&) = delete;
  BareCommunicator& operator=(const BareCommunicator&) = delete;
  ~BareCommunicator() { nccl_.ncclCommAbort(comm_); }

  void all_reduce(Buffer values) const {
    wait_for(nccl_.ncclAllReduce(values.data(), values.data(), values.count(), ncclFloat32, ncclSum,
                                 comm_, nullptr));
  }

 private:
  void wait_for(ncclResult_t result) const {
    while (result == ncclInProgress) nccl_.ncclCommGetAsyncError(comm_, &result);
    if (result != ncclSuccess) throw std::runtime_error(nccl_.ncclGetErrorString(result));
  }

  const NcclLibrary& nccl_ = NcclLibrary::load();
  ncclComm_t comm_ = nullptr;
};

void time_all_reduce(const Group& world, std::size_t largest) {
  const cuda::Array array(largest / sizeof(float), DataType::float32);
  const BareCommunicator blocking(world, true);
  const BareCommunicator polled(world, false);
  const auto synchronize_ranks = [&] { world.barrier(); };
  if (world.rank() == 0) {
    fmt::print(
        "all_reduce on {} ranks (target: within 2% of bare NCCL from 1 MiB up)\n"
        "{:>10} {:>10} {:>12} {:>10} {:>8} {:>13} {:>12}\n",
        world.size(), "bytes", "blocking", "non-blocking", "Regroup", "excess", "bare enqueue",
        "our enqueue");
  }
  for (std::size_t bytes = 4096; bytes <= largest; bytes *= 4) {
    const Buffer values = array.buffer().slice(0, bytes / sizeof(float));
    const Timing bare = measure([&] { blocking.all_reduce(values); }, synchronize_ranks);
    const Timing non_blocking = measure([&] { polled.all_reduce(values); }, synchronize_ranks);
    const Timing ours = measure([&] { world.all_reduce(values); }, synchronize_ranks);
    if (world.rank() != 0) continue;
    fmt::print("{:10} {:10.1f} {:12.1f} {:10.1f} {:7.1f}% {:13.1f} {:12.1f}\n", bytes, bare.total,
               non_blocking.total, ours.total, 100 * (ours.total / bare.total - 1), bare.enqueue,
               ours.enqueue);
  }
  world.barrier();
}

void time_kernels(std::size_t count) {
  const cuda::Array array(8 * count, DataType::float32);
  const Buffer all = array.buffer();
  const auto part = [&](std::size_t i) { return all.slice(i * count, count); };
  const auto floats = [&](std::size_t i) { return static_cast<float*>(part(i).data()); };
  // Zeros would send the device's division and square root down their slow paths.
  const std::vector<float> typical = typical_values(count);
  for (std::size_t i = 0; i < 4; ++i) cuda::copy(typical, part(i));

  double copy_speed = 0;
  const auto row = [&](const char* name, int arrays, const std::function<void()>& call) {
    const double us = measure(call, [] {}).total;
    const double speed = static_cast<double>(arrays * part(0).bytes()) / 1000 / us;
    if (copy_speed == 0) copy_speed = speed;
    fmt::print("{:12} {:10.1f} {:8.0f} {:8.0f}%\n", name, us, speed, 100 * speed / copy_speed);
  };
  fmt::print(
      "Passes over {} elements (targets: AdamW 85% of the copy, norm and checksum 80%)\n{:12} "
      "{:>10} {:>8} {:>9}\n",
      count, "", "us", "GB/s", "of copy");
  row("copy", 8,
      [&] { cuda_device.convert(all.slice(0, 4 * count), all.slice(4 * count, 4 * count)); });
  const kernels::AdamWFactors factors{1, 0.999F, 0.1F, 0.95F, 0.05F, 1, 1e-8F, 1e-3F};
  row("AdamW", 8, [&] {
    cuda_device.adamw(factors, part(0), {floats(1), floats(2), floats(3)}, part(4));
  });
  row("accumulate", 3, [&] { cuda_device.accumulate(part(0), floats(4), kernels::Term::further); });
  row("fixed point", 5, [&] {
    cuda_device.accumulate(part(0), reinterpret_cast<std::int64_t*>(floats(4)),
                           kernels::Term::further, {0x1p40, 0x1p60},
                           reinterpret_cast<std::int32_t*>(floats(7)));
  });
  kernels::ExactSum sum;
  row("norm", 1, [&] { cuda_device.add_squares({{{part(0), 0, &sum}}}); });
  constexpr std::size_t block = 4096 * sizeof(float);
  device::ChecksumTable table({});
  const device::ChecksumArray checked{static_cast<unsigned char*>(part(0).data()), part(0).bytes(),
                                      block, block, static_cast<std::uint64_t*>(part(4).data())};
  row("checksum", 1, [&] { table.store({checked}); });
}

/// Times a whole step of ReplicaOptimizer, with the vote and any checks that the options ask for.
void time_optimizer(Job& job, std::size_t count) {
  const cuda::Array weights(count, DataType::float32);
  const cuda::Array gradients(count, DataType::float32);
  cuda::copy(typical_values(count), gradients.buffer());
  ReplicaOptimizer optimizer(job, job.group("dp"), {{"weights", weights.buffer()}}, {});
  const auto step = [&] {
    job.run(job.step() + calls_in_sample, [&](Step& each) {
      optimizer.accumulate(each, gradients.buffer());
      optimizer.step(each);
    });
  };
  fmt::print("ReplicaOptimizer's step: {:.1f} us, with checksums {}\n",
             measure(step, [] {}).total / calls_in_sample,
             job.options().verify_state ? "on" : "off");
}

void run(std::size_t largest) {
  require(largest >= 4096 && largest <= std::size_t{1} << 30, "LARGEST must be from 4K to 1G");
  Job job = Job::join(Options::from_environment());
  cuda::choose_device(job.rank());
  if (job.world_size() > 1) {
    job.once([&] { time_all_reduce(job.world(), largest); });
    return;
  }
  time_kernels(largest / sizeof(float));
  time_optimizer(job, largest / sizeof(float));
}

}  // namespace
}  // namespace regroup

int main(int argc, char** argv) {
  return regroup::guarded_main(
      [&] { regroup::run(regroup::parse_size(argc > 1 ? argv[1] : "64M")); });
}
