// A double of NVML. Its device supports only some types of event, and reports the injected ones.

#include <chrono>

#include "src/device/nvml_library.hpp"
#include "src/device/verdicts.hpp"
#include "tests/doubles/machine.hpp"

namespace nvml = regroup::device::nvml;
namespace events = regroup::device::nvml_event;

namespace {

constexpr int not_supported = 3;
constexpr std::uint64_t supported = events::all & ~events::retirement;

struct Device {
  std::mutex mutex;  // Guards `queue`, `registered` and `handled`.
  std::condition_variable changed;
  std::deque<nvml::Event> queue;
  std::uint64_t registered = 0;
  bool handled = true;
  std::atomic<unsigned> advice = 0;
};

Device& device() {
  static Device& instance = *new Device;
  return instance;
}

/// Called when the watching thread asks for the next event or unsubscribes, which shows that it has
/// handled the last event. The caller holds the mutex.
void note_handled() {
  device().handled = true;
  device().changed.notify_all();
}

}  // namespace

void doubles::post_nvml_event(std::uint64_t type, std::uint64_t data) {
  std::unique_lock lock(device().mutex);
  device().queue.push_back({.device = &device(), .type = type, .data = data});
  device().handled = false;
  device().changed.notify_all();
  // Wait until the event is handled, so that a test knows in which step it takes effect.
  device().changed.wait(lock, [] { return device().handled; });
}

void doubles::advise(unsigned recovery_action) {
  device().advice = recovery_action;
  post_nvml_event(events::recovery_action, 0);
}

extern "C" {

int nvmlInit_v2() { return nvml::success; }
int nvmlShutdown() { return nvml::success; }

int nvmlEventSetFree(void* /*set*/) {
  const std::lock_guard lock(device().mutex);
  note_handled();
  return nvml::success;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char* /*bus_id*/, void** handle) {
  *handle = &device();
  return nvml::success;
}

int nvmlEventSetCreate(void** set) {
  *set = &device();
  return nvml::success;
}

int nvmlDeviceGetSupportedEventTypes(void* /*device*/, unsigned long long* types) {
  *types = supported;
  return nvml::success;
}

int nvmlDeviceRegisterEvents(void* /*device*/, unsigned long long types, void* /*set*/) {
  if ((types & ~supported) != 0) return not_supported;
  const std::lock_guard lock(device().mutex);
  device().registered = types;
  return nvml::success;
}

int nvmlEventSetWait_v2(void* /*set*/, nvml::Event* event, unsigned milliseconds) {
  auto& [mutex, changed, queue, registered, handled, advice] = device();
  std::unique_lock lock(mutex);
  if (queue.empty()) note_handled();
  if (queue.empty()) changed.wait_for(lock, std::chrono::milliseconds(milliseconds));
  if (queue.empty()) return nvml::timeout;
  *event = queue.front();
  queue.pop_front();
  return (event->type & registered) != 0 ? nvml::success : nvml::timeout;
}

int nvmlDeviceGetRemappedRows(void* /*device*/, unsigned* corrected, unsigned* uncorrected,
                              unsigned* pending, unsigned* failed) {
  *corrected = *uncorrected = *pending = *failed = 0;
  return nvml::success;
}

int nvmlDeviceGetFieldValues(void* /*device*/, int count, nvml::FieldValue* values) {
  for (nvml::FieldValue* value = values; value != values + count; ++value) {
    const bool known = value->field == nvml::FieldValue::recovery_action;
    value->status = known ? nvml::success : not_supported;
    value->value = device().advice;
  }
  return nvml::success;
}

}  // extern "C"
