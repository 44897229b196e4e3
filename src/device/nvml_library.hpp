#pragma once

#include <cstdint>

// NVML's header comes with neither the driver nor every toolkit, so the few declarations that
// Regroup needs are repeated here. tests/doubles/nvml_header_check.cpp compares them with the real
// header, where that is installed.
namespace regroup::device::nvml {

inline constexpr int success = 0;
inline constexpr int timeout = 10;
inline constexpr int gpu_is_lost = 15;
inline constexpr int reset_required = 16;

struct Event {
  void* device;
  std::uint64_t type;
  std::uint64_t data;
  std::uint32_t gpu_instance;
  std::uint32_t compute_instance;
};

struct FieldValue {
  static constexpr std::uint32_t recovery_action = 230;

  std::uint32_t field;
  std::uint32_t scope;
  std::int64_t timestamp;
  std::int64_t latency;
  std::int32_t type;
  std::int32_t status;
  std::uint32_t value;  // With `rest`, this stands for an 8-byte union.
  std::uint32_t rest;
};

#define REGROUP_NVML_FUNCTIONS(X)                                                 \
  X(nvmlDeviceGetFieldValues, void*, int, FieldValue*)                            \
  X(nvmlDeviceGetHandleByPciBusId_v2, const char*, void**)                        \
  X(nvmlDeviceGetRemappedRows, void*, unsigned*, unsigned*, unsigned*, unsigned*) \
  X(nvmlDeviceGetSupportedEventTypes, void*, unsigned long long*)                 \
  X(nvmlDeviceRegisterEvents, void*, unsigned long long, void*)                   \
  X(nvmlEventSetCreate, void**)                                                   \
  X(nvmlEventSetFree, void*)                                                      \
  X(nvmlEventSetWait_v2, void*, Event*, unsigned)                                 \
  X(nvmlInit_v2, void)                                                            \
  X(nvmlShutdown, void)

struct Functions {
#define REGROUP_DECLARE(name, ...) int (*name)(__VA_ARGS__) = nullptr;  // NOLINT(*-parentheses)
  REGROUP_NVML_FUNCTIONS(REGROUP_DECLARE)
#undef REGROUP_DECLARE
};

}  // namespace regroup::device::nvml
