#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "regroup/weight_sync.hpp"
#include "src/base/options.hpp"
#include "src/transport/network.hpp"

namespace regroup::sync {

using Clock = std::chrono::steady_clock;

/// SyncOptions after validation, with the defaults filled in and the addresses resolved.
struct Settings {
  /// Throws UsageError.
  explicit Settings(const SyncOptions& options);

  /// Starts UCX. Returns null if every peer must be on this machine, where shared memory is used.
  std::unique_ptr<transport::Network> start_network() const;

  std::string address;                    ///< As it was given, for messages.
  std::vector<Address> public_addresses;  ///< `address`, resolved to IP addresses.
  std::string key;
  /// Tags messages on the UCX network. It is derived from the key, but does not reveal the key.
  std::uint64_t id = 0;
  Duration timeout{};
  std::string machine;  ///< machine_id(), or empty if this side must not use shared memory.
  std::optional<NetworkInterface> route;  ///< The interface towards the peer. Empty for loopback.
};

/// Accepts any duration: a negative one means now, and a huge one does not overflow.
Clock::time_point deadline_after(Duration max_wait);

}  // namespace regroup::sync
