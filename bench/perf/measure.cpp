#include "bench/perf/measure.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "bench/perf/pattern.hpp"

namespace perf {
namespace {

using regroup::Buffer;
using regroup::Rank;

constexpr std::size_t mebibyte = std::size_t{1} << 20;
constexpr double sample_seconds = 0.03;
constexpr double max_calls_in_sample = 1e7;

void set_bytes(Buffer buffer, int byte) { std::memset(buffer.data(), byte, buffer.bytes()); }

}  // namespace

Bench::Bench(regroup::Group group, Method method, std::size_t max_bytes)
    : group_(std::move(group)),
      method_(method),
      input_(std::malloc(max_bytes + 1)),  // malloc(0) may be null.
      output_(std::malloc(max_bytes + 1)),
      capacity_((max_bytes / 512 + 1) * 512) {
  if (!input_ || !output_) {
    throw std::runtime_error(fmt::format("no memory for two buffers of {} bytes", max_bytes));
  }
  if (method_.cuda) device_ = regroup::cuda::Array(2 * capacity_, regroup::DataType::uint8);
}

Measurement Bench::measure(const Case& test, bool in_place) const {
  const Collective& collective = *test.collective;
  const std::size_t blocks = collective.has_blocks() ? group_.size() : 1;
  const std::size_t count = test.bytes / size_of(test.type) / blocks;
  const Call call = prepare(test, count * blocks, in_place);

  Measurement result{.in_place = in_place,
                     .ranks = group_.size(),
                     .root = call.root,
                     .bytes = count * blocks * size_of(test.type),
                     .count = count};
  for (int i = 0; i < method_.checks; ++i) {
    result.wrong = result.wrong.value_or(0) + check(collective, call);
  }
  // Zeros stay finite however often they are reduced in place.
  set_bytes(call.input, 0);
  set_bytes(call.output, 0);
  upload(call);
  result.microseconds = 1e6 * median_seconds(collective, on_chosen_device(call), result.bytes);
  return result;
}

Call Bench::prepare(const Case& test, std::size_t count, bool in_place) const {
  const Rank rank = group_.rank();
  const int ranks = group_.size();
  const auto view = [&](void* memory, Extent extent) {
    const Buffer whole(memory, extent == Extent::none ? 0 : count, test.type);
    if (extent != Extent::block) return whole;
    return whole.slice(in_place ? rank * (count / ranks) : 0, count / ranks);
  };
  return {.input = view(in_place ? output_.get() : input_.get(), test.collective->input),
          .output = view(output_.get(), test.collective->output),
          .op = test.op,
          .root = test.root % ranks,
          .previous = (rank + ranks - 1) % ranks,
          .next = (rank + 1) % ranks};
}

/// The buffer to give an operation for `host`: `host` itself, or its mirror with --device cuda.
Buffer Bench::on_chosen_device(Buffer host) const {
  if (!method_.cuda) return host;
  const auto distance = [&](const void* start) {
    return reinterpret_cast<std::uintptr_t>(host.data()) - reinterpret_cast<std::uintptr_t>(start);
  };
  const std::size_t offset = host.data() == input_.get() ? 0 : capacity_ + distance(output_.get());
  return Buffer(device_.buffer().slice(offset, 0).data(), host.count(), host.type()).on({});
}

Call Bench::on_chosen_device(Call call) const {
  call.input = on_chosen_device(call.input);
  call.output = on_chosen_device(call.output);
  return call;
}

void Bench::upload(const Call& call) const {
  if (!method_.cuda) return;
  for (const Buffer host : {call.input, call.output})
    regroup::cuda::copy(host, on_chosen_device(host));
}

std::int64_t Bench::check(const Collective& collective, const Call& call) const {
  const regroup::DataType type = call.input.type();
  set_bytes(call.output, Pattern::absent_byte);
  const Pattern input = collective.reduces()
                            ? Pattern::term(type, call.op, group_.rank(), group_.size())
                            : Pattern::payload(type, group_.rank());
  input.fill(call.input);
  upload(call);
  collective.run(group_, on_chosen_device(call));
  if (method_.cuda) regroup::cuda::copy(on_chosen_device(call.output), call.output);

  std::array wrong{static_cast<std::int64_t>(count_wrong(collective, call))};
  group_.all_reduce(wrong);
  return wrong[0];
}

std::size_t Bench::count_wrong(const Collective& collective, const Call& call) const {
  if (collective.to_root && group_.rank() != call.root) return 0;
  const regroup::DataType type = call.output.type();
  const int ranks = group_.size();
  const std::size_t first = collective.scatters ? group_.rank() * (call.input.count() / ranks) : 0;
  const auto from = [&](Rank rank, Buffer part) {
    return Pattern::payload(type, rank).count_wrong(part, first);
  };

  switch (collective.source) {
    case Source::nobody: return 0;
    case Source::root: return from(call.root, call.output);
    case Source::previous: return from(call.previous, call.output);
    case Source::reduction:
      return Pattern::result(type, call.op, ranks).count_wrong(call.output, first);
    case Source::every_rank: break;
  }
  const std::size_t block = call.output.count() / ranks;
  std::size_t wrong = 0;
  for (Rank rank = 0; rank < ranks; ++rank) {
    wrong += from(rank, call.output.slice(rank * block, block));
  }
  return wrong;
}

double Bench::seconds_per_call(const Collective& collective, const Call& call, int calls) const {
  if (method_.cuda) regroup::cuda::synchronize();
  group_.barrier();
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; ++i) collective.run(group_, call);
  if (method_.cuda) regroup::cuda::synchronize();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

  std::array slowest{elapsed.count() / calls};
  group_.all_reduce(slowest, regroup::ReduceOp::max);
  return slowest[0];
}

double Bench::median_seconds(const Collective& collective, const Call& call,
                             std::size_t bytes) const {
  const int warm_up = method_.warm_up.value_or(bytes < mebibyte ? 20 : 0);
  for (int i = 0; i < warm_up; ++i) collective.run(group_, call);

  int calls = method_.iterations.value_or(0);
  if (calls == 0) {
    const double estimate = seconds_per_call(collective, call, bytes > mebibyte ? 1 : 10);
    calls = 1 + static_cast<int>(std::min(sample_seconds / estimate, max_calls_in_sample));
  }
  std::array<double, 5> samples{};
  for (double& sample : samples) sample = seconds_per_call(collective, call, calls);
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

}  // namespace perf
