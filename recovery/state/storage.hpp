#pragma once

// Memory that the host or the device may have.

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "recovery/protocol/placement.hpp"
#include "src/device/memory.hpp"
#include "src/health/poison_guard.hpp"

namespace regroup {

/// Between any two of host and device memory. Complete on return.
void copy(ConstBuffer from, Buffer to);

protocol::Range addresses_of(ConstBuffer memory) noexcept;

/// The elements of `values`, numbered from `first`, that have a byte in `memory`.
protocol::Range elements_in(ConstBuffer values, std::uint64_t first, ConstBuffer memory) noexcept;

/// The run of `all` that follows `run`. It ends at a multiple of `length`, or with `all`.
inline protocol::Range next_run(protocol::Range run, protocol::Range all,
                                std::uint64_t length) noexcept {
  return {run.end, std::min(all.end, (run.end / length + 1) * length)};
}

struct Storage {
  /// Zeroed and, on the host, guarded.
  static Storage allocate(std::size_t count, DataType type, std::optional<CudaStream> device);

  /// Returns the huge pages that lie wholly in a part of host `values` to the system, which leaves
  /// them zeroed. Smaller parts would split a page, and free nothing.
  static void give_back(Buffer values) noexcept;

  std::shared_ptr<void> owner;
  Buffer values;
  PoisonGuard guard;
};

/// Room for one run of an array at a time.
class Workspace {
 public:
  /// With three states and their gradient, as in AdamW, a run fits a core's cache.
  static constexpr std::uint64_t host_run = 8192;
  /// Long enough to hide the waits for its checksums.
  static constexpr std::uint64_t device_run = std::uint64_t{1} << 24;

  /// For up to `length` elements of `like`, of its type and where it lies. Its data is not used.
  Workspace(ConstBuffer like, std::uint64_t length);

  Buffer first(std::size_t count) const noexcept { return room_.slice(0, count); }

 private:
  std::vector<std::byte> host_;
  std::optional<device::Scratch> device_;
  Buffer room_;
};

}  // namespace regroup
