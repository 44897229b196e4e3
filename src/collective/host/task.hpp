#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "regroup/errors.hpp"
#include "src/collective/operation.hpp"

namespace regroup::collective {

class TaskQueue;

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

}  // namespace regroup::collective
