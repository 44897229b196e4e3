#pragma once

#include <array>
#include <cstddef>
#include <span>

namespace regroup::transport {

/// Copies into slots that other cores will read. One thread at a time.
///
/// Ordinary stores are twice as fast as streaming (non-temporal) stores if the readers share the
/// writer's last-level cache, and half as fast if every cache line must first be fetched back from
/// another die. That can change whenever a process or a virtual processor moves, so this class
/// times both kinds now and then, and uses the faster.
class SlotWriter {
 public:
  void write(std::byte* to, std::span<const std::byte> from) noexcept;

 private:
  unsigned writes_ = 0;
  bool prefers_streaming_ = false;
  std::array<double, 2> best_seconds_per_byte_{};  // Of ordinary stores, and of streaming ones.
};

}  // namespace regroup::transport
