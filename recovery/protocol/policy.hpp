#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "regroup/options.hpp"

namespace regroup::protocol {

/// The options on which all members of a job must agree, and the timeouts that follow from them.
/// Each member sends its Policy when it joins. A new field needs a line in policy.cpp's table.
struct Policy {
  Strategies strategies;
  Transport transport = Transport::automatic;
  int world_size = 1;  ///< The size at which the job starts.
  int min_world_size = 1;
  int max_world_size = 1;
  int replicas = 2;
  Duration heartbeat_timeout{};
  Duration op_timeout{};
  Duration join_timeout{};
  Duration grace_period{};
  std::string checkpoint_dir;
  std::int64_t checkpoint_every = 0;
  bool replace_stragglers = false;
  bool warm_spares = false;
  int checkpoint_memory = 0;

  static Policy of(const Options& options);
  bool operator==(const Policy&) const = default;

  Duration heartbeat_interval() const noexcept;
  /// How long one attempt to connect to another machine lasts while the network is down.
  Duration redial_time() const noexcept;
  /// The shortest time that the job waits for silent members whose state it cannot do without.
  Duration min_outage_timeout() const noexcept;
  /// How long a coordinator's lease in etcd lasts.
  Duration lease_time() const noexcept;
  /// The longest that a failover through the lease store may take.
  Duration election_time() const noexcept { return 4 * lease_time() + 3 * heartbeat_timeout; }
  bool can_save() const noexcept { return !checkpoint_dir.empty(); }
  bool has_checkpoints() const noexcept { return can_save() || checkpoint_memory > 0; }
  bool can_roll_back() const noexcept {
    return has_checkpoints() && (strategies.retry || strategies.recover || strategies.elastic);
  }
};

/// Describes the first option in which `own` differs from `job`, as in "the number of replicas is
/// 3, but 2 in the job". Empty if they agree.
std::optional<std::string> difference(const Policy& own, const Policy& job);

}  // namespace regroup::protocol
