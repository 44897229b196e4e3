#pragma once

#include <memory>
#include <thread>
#include <vector>

#include "regroup/errors.hpp"
#include "src/collective/operation.hpp"

namespace regroup::collective {

class TaskQueue;

/// The result of the tasks of one call or batch. The engine's lock guards it.
struct Completion {
  std::size_t unfinished = 0;
  bool failed = false;
  mutable std::thread::id waiter;      ///< The last thread that called Engine::wait(), if any.
  std::shared_ptr<const Fault> fault;  ///< Null if the tasks failed because the engine closed.
  std::string_view operation;          ///< The name of the first operation that failed.
};

/// Small all_reduces that travel as one. Their inputs are copied into `packed` when the task
/// begins, and their outputs are copied out of it when the task finishes.
struct Bundle {
  std::span<const Operation> parts;
  std::vector<std::byte> packed;
};

/// One host operation in a TaskQueue. The caller owns it, so that queuing allocates nothing, and
/// must keep it until it has finished or failed.
struct Task {
  Operation operation;
  Form form = Form::plain;
  Bundle* bundle = nullptr;  ///< If coalesced; `operation` then works on its packed bytes.
  TaskQueue* queue = nullptr;
  Completion* completion = nullptr;
  Task* next = nullptr;  ///< The task behind this one in `queue`.
  trace::FlightRecorder::RecordId record = {};
};

}  // namespace regroup::collective
