#pragma once

#include <array>
#include <cstddef>
#include <span>

namespace regroup::transport {

/// Copies into slots that other cores will read.
///
/// Ordinary stores are twice as fast as streaming ones if the readers share our last-level cache,
/// and half as fast if every line must first be won back from another die. Which holds
/// changes whenever a process or a virtual processor moves, so this times both now and then.
class SlotWriter {
 public:
  void write(std::byte* to, std::span<const std::byte> from) noexcept;

 private:
  unsigned writes_ = 0;
  bool prefers_streaming_ = false;
  std::array<double, 2> best_seconds_per_byte_{};  // Of ordinary stores, and of streaming ones.
};

}  // namespace regroup::transport
