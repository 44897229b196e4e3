#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <thread>
#include <vector>

#include "regroup/errors.hpp"
#include "regroup/operations.hpp"
#include "src/trace/flight_recorder.hpp"

namespace regroup::collective {

using detail::Kind;
using detail::Operation;

class TaskQueue;

/// What an operation is part of. Ranks must agree on it.
enum class Form : std::uint8_t { plain, coalesced, bytes };

/// How the tasks of one call or batch have fared.
struct Completion {
  std::size_t unfinished = 0;
  bool failed = false;
  mutable std::thread::id waiter;      ///< The last that has come to wait for it, if any.
  std::shared_ptr<const Fault> fault;  ///< Null if they failed because the gate closed.
  std::string_view operation;          ///< The first that failed.
};

/// Small all_reduces that travel as one.
struct Bundle {
  std::span<const Operation> parts;
  std::vector<std::byte> packed;
};

/// One operation on its way through the gate. It lives with the caller.
struct Task {
  Operation operation;
  Form form = Form::plain;
  Bundle* bundle = nullptr;  ///< If coalesced; `operation` then works on its packed bytes.
  TaskQueue* queue = nullptr;
  Completion* completion = nullptr;
  Task* next = nullptr;
  trace::FlightRecorder::Ticket record = {};
};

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

inline trace::FlightRecorder::Call flight_call(const Operation& operation, std::string_view group,
                                               std::uint64_t sequence) noexcept {
  const bool has_peer = has_root(operation.kind) || is_point_to_point(operation.kind);
  return {to_string(operation.kind), group, sequence,
          std::max(operation.input.bytes(), operation.output.bytes()),
          has_peer ? operation.peer : -1};
}

}  // namespace regroup::collective
