#include "src/device/event.hpp"

#include <mutex>
#include <vector>

namespace regroup::device {
namespace {

struct Pool {
  std::mutex mutex;
  std::vector<runtime::Event> events;
};

Pool& pool() {
  static Pool& instance = *new Pool;  // Never destroyed: the CUDA runtime may go first.
  return instance;
}

runtime::Event take() {
  auto& [mutex, events] = pool();
  std::unique_lock lock(mutex);
  if (events.empty()) {
    lock.unlock();
    return runtime::create_event();
  }
  const runtime::Event event = events.back();
  events.pop_back();
  return event;
}

void give_back(runtime::Event event) {
  auto& [mutex, events] = pool();
  const std::lock_guard lock(mutex);
  events.push_back(event);
}

}  // namespace

Event::Event(CudaStream stream) : event_(take()) {
  try {
    runtime::record(event_, stream);
  } catch (...) {
    give_back(event_);
    throw;
  }
}

Event::~Event() { give_back(event_); }

}  // namespace regroup::device
