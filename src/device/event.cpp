#include "src/device/event.hpp"

#include <mutex>
#include <vector>

namespace regroup::device {
namespace {

/// The CUDA events that no Event is using.
struct Pool {
  std::mutex mutex;  // Guards `events`.
  std::vector<runtime::Event> events;
};

Pool& pool() {
  // Never destroyed, because the CUDA runtime may shut down before static destructors run.
  static Pool& instance = *new Pool;
  return instance;
}

runtime::Event take_from_pool() {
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

void return_to_pool(runtime::Event event) {
  auto& [mutex, events] = pool();
  const std::lock_guard lock(mutex);
  events.push_back(event);
}

}  // namespace

Event::Event(CudaStream stream) : event_(take_from_pool(), return_to_pool) {
  runtime::record(event_.get(), stream);
}

}  // namespace regroup::device
