// Compares Regroup's own declarations of NVML with the real header, where that is installed.

#if __has_include(<nvml.h>)

#include <nvml.h>

#include <cstddef>
#include <type_traits>

#include "src/device/nvml_library.hpp"
#include "src/device/verdicts.hpp"

namespace regroup::device::nvml {
namespace {

static_assert(success == NVML_SUCCESS && timeout == NVML_ERROR_TIMEOUT);
static_assert(gpu_is_lost == NVML_ERROR_GPU_IS_LOST && reset_required == NVML_ERROR_RESET_REQUIRED);

static_assert(sizeof(Event) == sizeof(nvmlEventData_t));
static_assert(offsetof(Event, type) == offsetof(nvmlEventData_t, eventType));
static_assert(offsetof(Event, data) == offsetof(nvmlEventData_t, eventData));

static_assert(sizeof(FieldValue) == sizeof(nvmlFieldValue_t));
static_assert(offsetof(FieldValue, status) == offsetof(nvmlFieldValue_t, nvmlReturn));
static_assert(offsetof(FieldValue, value) == offsetof(nvmlFieldValue_t, value));

static_assert(nvml_event::single_bit == nvmlEventTypeSingleBitEccError);
static_assert(nvml_event::double_bit == nvmlEventTypeDoubleBitEccError);
static_assert(nvml_event::xid == nvmlEventTypeXidCriticalError);
#ifdef nvmlEventTypeGpuRecoveryAction
static_assert(FieldValue::recovery_action == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION);
static_assert(nvml_event::retirement == nvmlEventTypeDramRetirementEvent);
static_assert(nvml_event::retirement_failure == nvmlEventTypeDramRetirementFailure);
static_assert(nvml_event::poison == nvmlEventTypeNonFatalPoisonError);
static_assert(nvml_event::fatal_poison == nvmlEventTypeFatalPoisonError);
static_assert(nvml_event::unavailable == nvmlEventTypeGpuUnavailableError);
static_assert(nvml_event::recovery_action == nvmlEventTypeGpuRecoveryAction);
#endif

template <class Ours, class Theirs>
constexpr bool passed_alike = std::is_same_v<Ours, Theirs> ||
                              (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>);

template <class... Ours, class... Theirs>
constexpr bool called_alike(int (* /*ours*/)(Ours...), nvmlReturn_t (* /*theirs*/)(Theirs...)) {
  return (passed_alike<Ours, Theirs> && ...);
}

#define REGROUP_COMPARE(name, ...) static_assert(called_alike(Functions().name, &::name));
REGROUP_NVML_FUNCTIONS(REGROUP_COMPARE)

}  // namespace
}  // namespace regroup::device::nvml

#endif
