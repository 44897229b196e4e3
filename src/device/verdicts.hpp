#pragma once

#include <cstdint>

#include "src/device/errors.hpp"

// The Verdict for each error and event of a device. docs/gpu.md has the same tables.
namespace regroup::device {

/// For a cudaError_t. `proceed` means that only the call was wrong, and the context still works.
Verdict judge_cuda_error(int code) noexcept;

/// The types of NVML's events.
namespace nvml_event {
inline constexpr std::uint64_t single_bit = 0x1;
inline constexpr std::uint64_t double_bit = 0x2;
inline constexpr std::uint64_t xid = 0x8;
inline constexpr std::uint64_t retirement = 0x400;
inline constexpr std::uint64_t retirement_failure = 0x800;
inline constexpr std::uint64_t poison = 0x1000;
inline constexpr std::uint64_t fatal_poison = 0x2000;
inline constexpr std::uint64_t unavailable = 0x4000;
inline constexpr std::uint64_t recovery_action = 0x8000;
inline constexpr std::uint64_t all = single_bit | double_bit | xid | retirement |
                                     retirement_failure | poison | fatal_poison | unavailable |
                                     recovery_action;
}  // namespace nvml_event

/// An event does not say which process it hit, so this is the verdict for a process whose own
/// context still works. `data` is the Xid or, for `recovery_action`, the action that the driver
/// advises.
Finding judge_nvml_event(std::uint64_t type, std::uint64_t data);

}  // namespace regroup::device
