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

/// How one side reaches the other: SyncOptions, checked and looked up.
struct Settings {
  /// Throws UsageError.
  explicit Settings(const SyncOptions& options);

  /// Null if every peer has to be on this machine.
  std::unique_ptr<transport::Network> start_network() const;

  std::string address;         ///< As it was given, for messages.
  std::vector<Address> seeds;  ///< Numeric.
  std::string key;
  std::uint64_t id = 0;  ///< Marks messages on the network, and does not give the key away.
  Duration timeout{};
  std::string machine;                    ///< Empty if this side shares no memory.
  std::optional<NetworkInterface> route;  ///< Empty for loopback.
};

/// Any patience is valid: a negative one is none, and a huge one does not overflow.
Clock::time_point deadline_after(Duration patience);

}  // namespace regroup::sync
