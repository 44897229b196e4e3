#include "src/device/health.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>

#include "src/base/check.hpp"
#include "src/base/log.hpp"
#include "src/base/posix.hpp"
#include "src/base/shared_library.hpp"
#include "src/device/nvml_library.hpp"
#include "src/device/runtime.hpp"
#include "src/device/verdicts.hpp"

namespace regroup::device {
namespace {

/// Nothing interrupts NVML's wait, so this is also how long the watch takes to stop.
constexpr unsigned wait_ms = 50;

void check(int status, const char* call) {
  require(status == nvml::success, "{} returned NVML error {}", call, status);
}

/// A subscription to the events of the member's device.
class Subscription {
 public:
  Subscription() = default;
  Subscription(const Subscription&) = delete;
  Subscription& operator=(const Subscription&) = delete;

  ~Subscription() {
    if (set_ != nullptr) nvml_.nvmlEventSetFree(set_);
    if (initialized_) nvml_.nvmlShutdown();
  }

  void open() {
    const std::string bus_id = runtime::pci_bus_id();
    const SharedLibrary library("NVML", "REGROUP_NVML_LIBRARY", {"libnvidia-ml.so.1"});
#define REGROUP_RESOLVE(name, ...) library.resolve(#name, nvml_.name);
    REGROUP_NVML_FUNCTIONS(REGROUP_RESOLVE)
#undef REGROUP_RESOLVE
    check(nvml_.nvmlInit_v2(), "nvmlInit");
    initialized_ = true;
    check(nvml_.nvmlDeviceGetHandleByPciBusId_v2(bus_id.c_str(), &device_),
          "nvmlDeviceGetHandleByPciBusId");
    check(nvml_.nvmlEventSetCreate(&set_), "nvmlEventSetCreate");
    // One unsupported type would fail the whole registration.
    unsigned long long supported = 0;
    check(nvml_.nvmlDeviceGetSupportedEventTypes(device_, &supported),
          "nvmlDeviceGetSupportedEventTypes");
    check(nvml_.nvmlDeviceRegisterEvents(device_, supported & nvml_event::all, set_),
          "nvmlDeviceRegisterEvents");
  }

  /// What is wrong with the device now, whenever it happened.
  std::optional<Finding> condition() const {
    std::optional<Finding> worst;
    unsigned corrected = 0, uncorrected = 0, pending = 0, failed = 0;
    if (nvml_.nvmlDeviceGetRemappedRows(device_, &corrected, &uncorrected, &pending, &failed) ==
        nvml::success) {
      if (pending != 0) worst = {Verdict::proceed, "a row will be remapped at the next reset"};
      if (failed != 0) worst = {Verdict::keep_out, "a row of memory could not be remapped"};
    }
    nvml::FieldValue action = {.field = nvml::FieldValue::recovery_action};
    if (nvml_.nvmlDeviceGetFieldValues(device_, 1, &action) == nvml::success &&
        action.status == nvml::success && action.value != 0) {
      const Finding asked = judge_nvml_event(nvml_event::recovery_action, action.value);
      if (!worst || asked.verdict > worst->verdict) worst = asked;
    }
    return worst;
  }

  /// Empty if nothing happens for a while.
  std::optional<Finding> next() const {
    nvml::Event event = {};
    const int status = nvml_.nvmlEventSetWait_v2(set_, &event, wait_ms);
    if (status == nvml::timeout) return std::nullopt;
    if (status == nvml::gpu_is_lost) return Finding{Verdict::keep_out, "NVML has lost the device"};
    if (status == nvml::reset_required) return Finding{Verdict::keep_out, "NVML asks for a reset"};
    check(status, "nvmlEventSetWait");

    Finding finding = judge_nvml_event(event.type, event.data);
    // The event may be another process's. Our own context and the device's condition tell more.
    for (const std::optional<Finding>& other : {runtime::probe(), condition()}) {
      if (other && other->verdict > finding.verdict) {
        finding = {other->verdict, finding.evidence + "; " + other->evidence};
      }
    }
    return finding;
  }

 private:
  nvml::Functions nvml_;
  bool initialized_ = false;
  void* device_ = nullptr;
  void* set_ = nullptr;
};

void watch(const std::atomic<bool>& stop, const std::function<void(const Finding&)>& found) {
  try {
    Subscription events;
    events.open();
    for (auto finding = events.condition(); !stop; finding = events.next()) {
      if (!finding) continue;
      found(*finding);
      if (finding->verdict == Verdict::keep_out) return;
    }
  } catch (const Error& error) {
    found(error.finding());
  } catch (const UsageError& error) {
    static std::once_flag said;
    std::call_once(said, [&] { log::info("not watching the device's health: {}", error.what()); });
  }
}

}  // namespace

bool in_use() noexcept { return runtime::ordinal().has_value(); }

struct HealthWatch::Impl {
  std::atomic<bool> stop = false;
  std::thread thread;
};

HealthWatch::HealthWatch(std::function<void(const Finding&)> found)
    : impl_(std::make_unique<Impl>()) {
  impl_->thread = start_thread("regroup-health",
                               [this, found = std::move(found)] { watch(impl_->stop, found); });
}

HealthWatch::~HealthWatch() {
  impl_->stop = true;
  impl_->thread.join();
}

}  // namespace regroup::device
