#include "src/device/verdicts.hpp"

#include <fmt/core.h>

namespace regroup::device {
namespace {

Finding judge_xid(std::uint64_t xid) {
  const auto found = [&](Verdict verdict, const char* meaning) {
    return Finding{verdict, fmt::format("Xid {}: {}", xid, meaning)};
  };
  switch (xid) {
    case 48: return found(Verdict::keep_out, "double-bit ECC error");
    case 63: return found(Verdict::proceed, "a row will be remapped at the next reset");
    case 64: return found(Verdict::keep_out, "a row could not be remapped");
    case 74: return found(Verdict::keep_out, "NVLink error");
    case 79: return found(Verdict::keep_out, "the device has fallen off the bus");
    case 92: return found(Verdict::proceed, "a high rate of single-bit ECC errors");
    case 94: return found(Verdict::repair, "contained memory error");
    case 95: return found(Verdict::keep_out, "uncontained memory error");
    case 119:
    case 120: return found(Verdict::keep_out, "the device's system processor has failed");
    case 140: return found(Verdict::keep_out, "unrecovered ECC error");
    case 46:
    case 62:
    case 109:
    case 110:
    case 136:
    case 143:
    case 155:
    case 156:
    case 158: return found(Verdict::keep_out, "NVIDIA's catalog asks for a reset of the device");
    // Other Xids mostly come from a bug in some program's kernel. If that program is this process,
    // its context is lost, which the caller checks separately.
    default: return found(Verdict::proceed, "not a known fault of the hardware");
  }
}

Finding judge_recovery_action(std::uint64_t action) {
  switch (action) {
    case 0: return {Verdict::proceed, "the driver has changed its advice"};
    case 1: return {Verdict::keep_out, "the driver asks for a reset of the device"};
    case 2: return {Verdict::keep_out, "the driver asks for a reboot"};
    case 3: return {Verdict::drain, "the driver asks that peer-to-peer traffic stop"};
    case 4: return {Verdict::drain, "the driver asks that the device be drained and reset"};
    default: return {Verdict::drain, fmt::format("the driver asks for recovery action {}", action)};
  }
}

}  // namespace

// The codes are numbers, so that a build without CUDA's header has the table too. A test compares
// them with the header.
Verdict judge_cuda_error(int code) noexcept {
  switch (code) {
    case 0:    // SUCCESS
    case 1:    // INVALID_VALUE
    case 2:    // OUT_OF_MEMORY
    case 101:  // INVALID_DEVICE
    case 200:  // INVALID_IMAGE
    case 209:  // NO_BINARY_FOR_GPU
    case 221:  // JIT_COMPILER_NOT_FOUND
    case 222:  // UNSUPPORTED_PTX_VERSION
    case 400:  // INVALID_HANDLE
    case 600:  // NOT_READY
    case 801:  // NOT_SUPPORTED
    case 900:  // STREAM_CAPTURE_UNSUPPORTED
    case 901:  // STREAM_CAPTURE_INVALIDATED
    case 906:  // STREAM_CAPTURE_IMPLICIT
      return Verdict::proceed;
    case 46:   // DEVICE_UNAVAILABLE
    case 100:  // NO_DEVICE
    case 802:  // SYSTEM_NOT_READY
      return Verdict::keep_out;
    // The errors that destroy the context (CUDA calls them sticky), and any unknown error.
    default: return Verdict::restart;
  }
}

Finding judge_nvml_event(std::uint64_t type, std::uint64_t data) {
  using namespace nvml_event;
  switch (type) {
    case single_bit: return {Verdict::proceed, "a single-bit ECC error was corrected"};
    case double_bit: return {Verdict::repair, "an uncorrectable ECC error"};
    case xid: return judge_xid(data);
    case retirement: return {Verdict::proceed, "a page or row of memory was retired"};
    case retirement_failure: return {Verdict::keep_out, "bad memory could not be retired"};
    case poison: return {Verdict::repair, "poisoned memory was found"};
    case fatal_poison: return {Verdict::restart, "poisoned memory was consumed"};
    case unavailable: return {Verdict::keep_out, "the device has become unavailable"};
    case recovery_action: return judge_recovery_action(data);
    default: return {Verdict::proceed, fmt::format("an NVML event of type {:#x}", type)};
  }
}

}  // namespace regroup::device
