#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "protocol/view.hpp"
#include "regroup/buffer.hpp"
#include "regroup/options.hpp"

namespace regroup::protocol {

enum class StateKind : std::uint8_t { replicated, rewound, per_rank, sharded };

/// The most elements in one state.
inline constexpr std::uint64_t max_state_count = std::uint64_t{1} << 48;

struct StateDeclaration {
  std::string name;
  StateKind kind = StateKind::replicated;
  std::string group;  ///< A GroupRule's name.
  DataType type = DataType::uint8;
  std::uint64_t count = 0;
  std::uint64_t granule = 1;
  /// Its size changes, and travels with it. `count` is 1: a member holds all of it or nothing.
  bool resizable = false;
  bool inherited = false;  ///< See Protection::inherited.

  bool operator==(const StateDeclaration&) const = default;
};

/// Stands where a seat's number would, for state that is not per rank.
inline constexpr int no_seat = -1;

/// Names one array in the whole job, whatever its number of ranks: "master", "master@tp1.pp0" or
/// "generator@seat3". Members whose keys are equal hold copies of the same thing.
std::string array_key(const StateDeclaration& state, const MeshShape& shape, const Place& place,
                      int seat = no_seat);

/// What a member's program has declared.
struct Declaration {
  std::optional<MeshShape> shape;
  std::optional<Place> place;
  std::vector<StateDeclaration> states;
  std::map<std::string, std::string> settings;
  bool complete = false;  ///< It has reached its first step, and can declare no more.
  /// The rank that its program started with. It gets that back whenever the job is whole.
  std::optional<Rank> home;

  bool operator==(const Declaration&) const = default;
};

/// The options that the members of a job must share.
struct Policy {
  Strategies strategies;
  Transport transport = Transport::automatic;
  int world_size = 1;  ///< At the start.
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

  static Policy of(const Options& options);
  bool operator==(const Policy&) const = default;

  Duration heartbeat_interval() const noexcept;
  /// How long one attempt to reach another machine lasts, while the network is down.
  Duration redial_time() const noexcept;
  /// How long the job waits at the least for silent members that it cannot do without.
  Duration least_patience() const noexcept;
  /// How long a coordinator's lease in etcd lasts, and a change of coordinator by an arbiter may.
  Duration lease_time() const noexcept;
  Duration election_time() const noexcept { return 4 * lease_time() + 3 * heartbeat_timeout; }
  bool can_save() const noexcept { return !checkpoint_dir.empty(); }
  bool can_roll_back() const noexcept {
    return can_save() && (strategies.retry || strategies.recover || strategies.elastic);
  }
};

/// The first way in which `own` differs from `job`, as "replicas is 3, but 2 in the job".
std::optional<std::string> difference(const Policy& own, const Policy& job);
std::optional<std::string> difference(const MeshShape& own, const MeshShape& job);
std::optional<std::string> difference(const Declaration& own, const Declaration& job);

}  // namespace regroup::protocol
