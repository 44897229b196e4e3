#include "tests/unit/collective/trial.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <type_traits>

namespace regroup::test {
namespace {

using Bytes = std::vector<unsigned char>;

// The data repeats, which keeps the reference cheap. The period is prime, so that a misplaced chunk
// still shows.
constexpr std::size_t period = 251;

std::uint64_t mix(std::uint64_t a, std::uint64_t b, std::uint64_t c) {
  std::uint64_t x = (a * 1000003 + b) * 1000003 + c + 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

template <class T>
T value(const Trial& trial, Rank rank, std::size_t index) {
  const std::uint64_t bits = mix(trial.seed, rank, index);
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(bits);
  } else {
    // Sums of these values are rounded, so another order of the terms gives other bits.
    return T(static_cast<float>(bits % 4000037) / 1000003.0F - 2.0F);
  }
}

template <class T>
T combine(T a, T b, ReduceOp op) {
  if (op == ReduceOp::min) return std::min(a, b);
  if (op == ReduceOp::max) return std::max(a, b);
  using Wrapping = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  const auto x = static_cast<Wrapping>(+a);
  const auto y = static_cast<Wrapping>(+b);
  return static_cast<T>(op == ReduceOp::prod ? x * y : x + y);
}

template <class T>
T reduced_value(const Trial& trial, std::size_t index) {
  using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;
  auto total = static_cast<Wide>(value<T>(trial, 0, index));
  for (Rank rank = 1; rank < trial.size; ++rank) {
    total = combine(total, static_cast<Wide>(value<T>(trial, rank, index)), trial.op);
  }
  return T(trial.op == ReduceOp::avg ? total / static_cast<Wide>(trial.size) : total);
}

constexpr Rank reduction = -1;

template <class T>
Bytes one_period_as(const Trial& trial, Rank rank, std::size_t offset, std::size_t count) {
  Bytes bytes(std::min(count, period) * sizeof(T));
  for (std::size_t i = 0; i < std::min(count, period); ++i) {
    const std::size_t index = (offset + i) % period;
    const T element =
        rank == reduction ? reduced_value<T>(trial, index) : value<T>(trial, rank, index);
    std::memcpy(&bytes[i * sizeof(T)], &element, sizeof(T));
  }
  return bytes;
}

/// Writes `count` elements of a rank's input, or of the `reduction` of all, from `offset` on.
unsigned char* write(unsigned char* to, const Trial& trial, Rank rank, std::size_t offset,
                     std::size_t count) {
  constexpr std::array by_type{one_period_as<float>,        one_period_as<double>,
                               one_period_as<Float16>,      one_period_as<BFloat16>,
                               one_period_as<std::int8_t>,  one_period_as<std::uint8_t>,
                               one_period_as<std::int32_t>, one_period_as<std::int64_t>};
  const Bytes tile = by_type.at(static_cast<std::size_t>(trial.type))(trial, rank, offset, count);
  for (std::size_t left = count * size_of(trial.type); left != 0;) {
    const std::size_t bytes = std::min(left, tile.size());
    to = std::copy_n(tile.data(), bytes, to);
    left -= bytes;
  }
  return to;
}

std::size_t uneven_count(const Trial& trial, Rank from, Rank to) {
  const std::uint64_t bits = mix(~trial.seed, from, to);
  if (from == trial.root && to == (from + 1) % trial.size) return trial.count;
  return bits % 2 == 0 ? 0 : (bits >> 1) % (trial.count + 1);
}

std::size_t block_count(const Trial& trial, Rank owner) {
  return uneven_count(trial, owner, (owner + 1) % trial.size);
}

/// The counts of the blocks that make up a rank's input.
std::vector<std::size_t> input_counts(const Trial& trial, Rank rank) {
  std::vector<std::size_t> counts(trial.size, trial.count);
  switch (trial.pattern) {
    case Pattern::barrier: return {};
    case Pattern::all_reduce:
    case Pattern::reduce:
    case Pattern::broadcast:
    case Pattern::all_gather:
    case Pattern::gather: return {trial.count};
    case Pattern::uneven_all_gather: return {block_count(trial, rank)};
    case Pattern::scatter: return rank == trial.root ? counts : std::vector<std::size_t>();
    case Pattern::reduce_scatter:
    case Pattern::all_to_all: break;
    case Pattern::uneven_reduce_scatter:
      for (Rank to = 0; to < trial.size; ++to) counts[to] = block_count(trial, to);
      break;
    case Pattern::uneven_all_to_all:
    case Pattern::messages:
      for (Rank to = 0; to < trial.size; ++to) counts[to] = uneven_count(trial, rank, to);
      break;
  }
  return counts;
}

std::size_t sum(const std::vector<std::size_t>& counts, std::size_t first = SIZE_MAX) {
  return std::reduce(counts.data(), counts.data() + std::min(first, counts.size()));
}

struct Source {
  Rank rank;
  int block;
};

/// The serial reference: which blocks of whose input make up a rank's output.
std::vector<Source> sources(const Trial& trial, Rank rank) {
  int block = 0;
  switch (trial.pattern) {
    case Pattern::barrier: return {};
    case Pattern::reduce:
      if (rank != trial.root) return {};
      [[fallthrough]];
    case Pattern::all_reduce: return {{reduction, 0}};
    case Pattern::broadcast: return {{trial.root, 0}};
    case Pattern::reduce_scatter:
    case Pattern::uneven_reduce_scatter: return {{reduction, rank}};
    case Pattern::scatter: return {{trial.root, rank}};
    case Pattern::gather:
      if (rank != trial.root) return {};
      [[fallthrough]];
    case Pattern::all_gather:
    case Pattern::uneven_all_gather: break;
    case Pattern::all_to_all:
    case Pattern::uneven_all_to_all:
    case Pattern::messages: block = rank; break;
  }
  std::vector<Source> all(trial.size);
  for (Rank from = 0; from < trial.size; ++from) all[from] = {from, block};
  return all;
}

}  // namespace

std::string to_string(const Trial& trial) {
  constexpr std::array<const char*, pattern_count> names{
      "barrier",    "all_reduce",        "reduce",         "broadcast",
      "all_gather", "uneven all_gather", "reduce_scatter", "uneven reduce_scatter",
      "gather",     "scatter",           "all_to_all",     "uneven all_to_all",
      "messages"};
  return fmt::format("{} of {} {} on {} ranks, {}, root {}, in place {}, seed {}",
                     names.at(static_cast<std::size_t>(trial.pattern)), trial.count,
                     regroup::to_string(trial.type), trial.size, regroup::to_string(trial.op),
                     trial.root, trial.in_place, trial.seed);
}

Part::Part(const Trial& trial, Rank rank)
    : trial_(trial), input_counts_(input_counts(trial, rank)) {
  const std::vector<Source> blocks = sources(trial, rank);
  for (const Source& source : blocks) {
    output_counts_.push_back(input_counts(trial, std::max(source.rank, 0)).at(source.block));
  }
  const std::size_t inputs = sum(input_counts_);
  const std::size_t outputs = sum(output_counts_);

  constexpr std::size_t guard = 9;  // Odd, so that buffers are aligned to their elements only.
  std::size_t input_at = guard;
  std::size_t output_at = 2 * guard + inputs;
  const bool has_in_place_form =
      trial.pattern != Pattern::uneven_all_to_all && trial.pattern != Pattern::messages;
  if (trial.pattern == Pattern::broadcast || (trial.in_place && has_in_place_form)) {
    output_at = guard;
    if (input_counts_.size() > blocks.size()) output_at += sum(input_counts_, rank);
    if (input_counts_.size() < blocks.size()) input_at += sum(output_counts_, rank);
  }
  const std::size_t element = size_of(trial.type);
  memory_.resize((std::max(input_at + inputs, output_at + outputs) + guard) * element);
  std::memset(memory_.data(), 0xa5, memory_.size());
  input_ = {&memory_[input_at * element], inputs, trial.type};
  output_ = {&memory_[output_at * element], outputs, trial.type};
  write(&memory_[input_at * element], trial, rank, 0, inputs);

  expected_ = memory_;
  unsigned char* at = &expected_[output_at * element];
  for (const Source& source : blocks) {
    const std::vector<std::size_t> counts = input_counts(trial, std::max(source.rank, 0));
    at = write(at, trial, source.rank, sum(counts, source.block), counts[source.block]);
  }
}

template <class Target>
void Part::call(Target& target) {
  const auto [pattern, size, count, type, op, root, in_place, seed] = trial_;
  switch (pattern) {
    case Pattern::barrier: target.barrier(); break;
    case Pattern::all_reduce: target.all_reduce(input_, output_, op); break;
    case Pattern::reduce: target.reduce(input_, output_, root, op); break;
    case Pattern::broadcast: target.broadcast(output_, root); break;
    case Pattern::all_gather: target.all_gather(input_, output_); break;
    case Pattern::uneven_all_gather: target.all_gather(input_, output_, output_counts_); break;
    case Pattern::reduce_scatter: target.reduce_scatter(input_, output_, op); break;
    case Pattern::uneven_reduce_scatter:
      target.reduce_scatter(input_, output_, input_counts_, op);
      break;
    case Pattern::gather: target.gather(input_, output_, root); break;
    case Pattern::scatter: target.scatter(input_, output_, root); break;
    case Pattern::all_to_all: target.all_to_all(input_, output_); break;
    case Pattern::uneven_all_to_all:
      target.all_to_all(input_, output_, input_counts_, output_counts_);
      break;
    case Pattern::messages:
      for (Rank peer = 0; peer < size; ++peer) {
        target.send(input_.slice(sum(input_counts_, peer), input_counts_[peer]), peer);
        target.recv(output_.slice(sum(output_counts_, peer), output_counts_[peer]), peer);
      }
      break;
  }
}

void Part::run(const Group& group) {
  if (trial_.pattern != Pattern::messages) return call(group);
  Batch batch = group.batch();
  call(batch);
  batch.run();
}

void Part::work_in(Buffer mirror) {
  for (Buffer* buffer : {&input_, &output_}) {
    const std::size_t offset = static_cast<unsigned char*>(buffer->data()) - memory_.data();
    *buffer =
        Buffer(mirror.slice(offset, 0).data(), buffer->count(), buffer->type()).on(mirror.stream());
  }
}

void Part::add_to(Batch& batch) { call(batch); }

}  // namespace regroup::test
