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

/// One protected array, as the program has declared it.
struct StateDeclaration {
  std::string name;
  StateKind kind = StateKind::replicated;
  std::string group;  ///< A GroupRule's name.
  DataType type = DataType::uint8;
  std::uint64_t count = 0;
  std::uint64_t granule = 1;  ///< Shards begin at multiples of this many elements.
  /// The size of the state changes, and is sent along with its contents. `count` is then 1, because
  /// a member holds all of it or nothing.
  bool resizable = false;
  bool inherited = false;  ///< See Protection::inherited.

  bool operator==(const StateDeclaration&) const = default;
};

/// Stands in for the number of a StableId, for state that is not per rank.
inline constexpr int no_stable_id = -1;

/// Names one array in the whole job, whatever the number of ranks: "master", "master@tp1.pp0" or,
/// for stable id 3, "generator@seat3". Members that have the same key hold copies of the same
/// array.
std::string array_key(const StateDeclaration& state, const MeshShape& shape,
                      const ModelCoords& model_coords, int stable_id = no_stable_id);

/// What a member's program has declared.
struct Declaration {
  std::optional<MeshShape> shape;
  std::optional<ModelCoords> model_coords;
  std::vector<StateDeclaration> states;
  std::map<std::string, std::string> settings;
  bool complete = false;  ///< The program has reached its first step, and can declare no more.
  /// The rank that the program started with. The member gets it back whenever the job has its full
  /// size.
  std::optional<Rank> initial_rank;
  int most_restart_size = 0;  ///< See Job::allow_resize_by_restart(). 0 if it was not called.

  /// `model_coords`, or all zeros if there are none.
  ModelCoords coords() const { return model_coords.value_or(ModelCoords{}); }
  bool operator==(const Declaration&) const = default;
};

/// The first way in which `own` differs from `job`, as "the mesh is tp=2, but tp=4 in the job".
std::optional<std::string> difference(const MeshShape& own, const MeshShape& job);
std::optional<std::string> difference(const Declaration& own, const Declaration& job);

}  // namespace regroup::protocol
