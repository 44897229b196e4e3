#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "recovery/protocol/policy.hpp"
#include "recovery/protocol/view.hpp"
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
inline constexpr int no_stable_id = -1;

/// Names one array in the whole job, whatever its number of ranks: "master", "master@tp1.pp0" or
/// "generator@seat3". Members whose keys are equal hold copies of the same thing.
std::string array_key(const StateDeclaration& state, const MeshShape& shape,
                      const ModelCoords& model_coords, int stable_id = no_stable_id);

/// What a member's program has declared.
struct Declaration {
  std::optional<MeshShape> shape;
  std::optional<ModelCoords> model_coords;
  std::vector<StateDeclaration> states;
  std::map<std::string, std::string> settings;
  bool complete = false;  ///< It has reached its first step, and can declare no more.
  /// The rank that its program started with. It gets that back whenever the job is whole.
  std::optional<Rank> initial_rank;

  bool operator==(const Declaration&) const = default;
};

/// The first way in which `own` differs from `job`, as "the mesh is tp=2, but tp=4 in the job".
std::optional<std::string> difference(const MeshShape& own, const MeshShape& job);
std::optional<std::string> difference(const Declaration& own, const Declaration& job);

}  // namespace regroup::protocol
