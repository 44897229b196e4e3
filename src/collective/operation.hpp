#pragma once

// What both back ends need to know about an operation.

#include <algorithm>
#include <chrono>

#include "regroup/operations.hpp"
#include "src/trace/flight_recorder.hpp"

namespace regroup::collective {

using Clock = std::chrono::steady_clock;
using detail::Kind;
using detail::Operation;

/// Says whether an operation is the caller's own (plain), stands for several all_reduces
/// (coalesced), or carries a byte string or its length (bytes). Ranks must agree on the form.
enum class Form : std::uint8_t { plain, coalesced, bytes };

constexpr std::string_view to_string(Kind kind) noexcept {
  switch (kind) {
    case Kind::barrier: return "barrier";
    case Kind::all_reduce: return "all_reduce";
    case Kind::reduce: return "reduce";
    case Kind::broadcast: return "broadcast";
    case Kind::all_gather: return "all_gather";
    case Kind::reduce_scatter: return "reduce_scatter";
    case Kind::gather: return "gather";
    case Kind::scatter: return "scatter";
    case Kind::all_to_all: return "all_to_all";
    case Kind::send: return "send";
    case Kind::recv: return "recv";
  }
  return "unknown";
}

constexpr bool reduces(Kind kind) noexcept {
  return kind == Kind::all_reduce || kind == Kind::reduce || kind == Kind::reduce_scatter;
}

constexpr bool has_root(Kind kind) noexcept {
  return kind == Kind::reduce || kind == Kind::broadcast || kind == Kind::gather ||
         kind == Kind::scatter;
}

constexpr bool is_point_to_point(Kind kind) noexcept {
  return kind == Kind::send || kind == Kind::recv;
}

constexpr bool is_floating(DataType type) noexcept {
  return type == DataType::float32 || type == DataType::float64 || type == DataType::float16 ||
         type == DataType::bfloat16;
}

/// The buffer of `operation` that every rank uses, and from which its type and count are taken.
inline ConstBuffer principal(const Operation& operation) {
  switch (operation.kind) {
    case Kind::all_gather: return operation.uneven ? operation.output : operation.input;
    case Kind::scatter:
    case Kind::recv: return operation.output;
    case Kind::all_to_all: return operation.input.count() != 0 ? operation.input : operation.output;
    default: return operation.input;
  }
}

/// How many of the first `operations` can run as one: at least 1. They are of one kind, and
/// `can_join(earlier, later)` holds for every pair of them.
template <class CanJoin>
std::size_t count_coalescible(std::span<const Operation> operations, CanJoin can_join) {
  constexpr std::size_t most = 64;  // The search is quadratic, and more would save little.
  std::size_t count = 1;
  for (; count < std::min(operations.size(), most); ++count) {
    const Operation& next = operations[count];
    const auto joins = [&](const Operation& earlier) {
      return earlier.kind == next.kind && can_join(earlier, next);
    };
    if (!std::ranges::all_of(operations.first(count), joins)) break;
  }
  return count;
}

/// The flight recorder's entry for the operation with this `sequence` number in its channel.
inline trace::FlightRecorder::Call flight_call(const Operation& operation, std::string_view group,
                                               std::uint64_t sequence) noexcept {
  const bool has_peer = has_root(operation.kind) || is_point_to_point(operation.kind);
  return {to_string(operation.kind), group, sequence,
          std::max(operation.input.bytes(), operation.output.bytes()),
          has_peer ? operation.peer : -1};
}

}  // namespace regroup::collective
