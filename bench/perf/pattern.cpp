#include "bench/perf/pattern.hpp"

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace perf {
namespace {

using regroup::DataType;
using regroup::Rank;
using regroup::ReduceOp;

constexpr std::size_t period = 4099;

/// At each element only this many ranks, in turn, give a term that changes the result.
constexpr int active_ranks = 4;

/// From 1 to `most`.
int pick(Rank rank, std::size_t element, int most) {
  std::uint64_t hash = (rank * period + element + 1) * 0x9e3779b97f4a7c15;
  hash = (hash ^ (hash >> 32)) * 0x9e3779b97f4a7c15;
  return 1 + static_cast<int>((hash >> 32) % most);
}

double term_at(ReduceOp op, Rank rank, int ranks, std::size_t element) {
  constexpr int most = 30;
  const bool active = (rank + element) % ranks < active_ranks;
  if (op == ReduceOp::prod) return active ? pick(rank, element, 3) : 1;
  if (active) return pick(rank, element, most);
  return op == ReduceOp::min ? most : 0;
}

double combine(ReduceOp op, double a, double b) {
  if (op == ReduceOp::min) return std::min(a, b);
  if (op == ReduceOp::max) return std::max(a, b);
  return op == ReduceOp::prod ? a * b : a + b;
}

void store(DataType type, double value, std::byte* place) {
  const auto put = [&](auto element) { std::memcpy(place, &element, sizeof element); };
  switch (type) {
    case DataType::float32: return put(static_cast<float>(value));
    case DataType::float64: return put(value);
    case DataType::float16: return put(regroup::Float16(static_cast<float>(value)));
    case DataType::bfloat16: return put(regroup::BFloat16(static_cast<float>(value)));
    case DataType::int8: return put(static_cast<std::int8_t>(value));
    case DataType::uint8: return put(static_cast<std::uint8_t>(value));
    case DataType::int32: return put(static_cast<std::int32_t>(value));
    case DataType::int64: return put(static_cast<std::int64_t>(value));
  }
}

}  // namespace

Pattern::Pattern(DataType type, const std::function<double(std::size_t)>& value)
    : bytes_(period * size_of(type)) {
  for (std::size_t i = 0; i < period; ++i) store(type, value(i), &bytes_[i * size_of(type)]);
}

Pattern Pattern::payload(DataType type, Rank rank) {
  return {type, [&](std::size_t i) { return pick(rank, i, 100); }};
}

Pattern Pattern::term(DataType type, ReduceOp op, Rank rank, int ranks) {
  return {type, [&](std::size_t i) { return term_at(op, rank, ranks, i); }};
}

Pattern Pattern::result(DataType type, ReduceOp op, int ranks) {
  const auto reduce = [&](std::size_t i) {
    double value = term_at(op, 0, ranks, i);
    for (Rank rank = 1; rank < ranks; ++rank)
      value = combine(op, value, term_at(op, rank, ranks, i));
    return op == ReduceOp::avg ? value / ranks : value;
  };
  return {type, reduce};
}

void Pattern::fill(regroup::Buffer buffer) const {
  auto* data = static_cast<std::byte*>(buffer.data());
  for (std::size_t at = 0; at < buffer.bytes(); at += bytes_.size()) {
    std::copy_n(bytes_.begin(), std::min(bytes_.size(), buffer.bytes() - at), data + at);
  }
}

std::size_t Pattern::count_wrong(regroup::ConstBuffer buffer, std::size_t first) const {
  const auto* data = static_cast<const std::byte*>(buffer.data());
  const std::size_t size = size_of(buffer.type());
  std::size_t wrong = 0;
  for (std::size_t i = 0; i < buffer.count(); ++i) {
    if (std::memcmp(data + i * size, &bytes_[(first + i) % period * size], size) != 0) ++wrong;
  }
  return wrong;
}

}  // namespace perf
