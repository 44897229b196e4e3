#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "recovery/protocol/commit_rule.hpp"
#include "regroup/mesh.hpp"

namespace regroup::protocol {

/// The share of the model that a rank works on. A program builds its model for one place, so a
/// member keeps it for life.
struct ModelCoords {
  int tp = 0;
  int pp = 0;
  int ep = 0;
  int expert_tp = 0;

  auto operator<=>(const ModelCoords&) const = default;
};

ModelCoords model_coords_of(const Mesh& mesh, Rank rank);

/// Every place of `mesh`, in order.
std::vector<ModelCoords> places_of(const Mesh& mesh);

/// The address in a door, without its port.
std::string_view host_of(std::string_view endpoint);

/// Whether only its own machine can reach that door.
bool is_on_loopback(std::string_view endpoint);

/// A member as its peers know it.
struct Peer {
  MemberId member = MemberId::none;
  std::string host;
  std::string address;        ///< Of its data path.
  std::string liveness_lock;  ///< Shows its death to processes on its machine. See LivenessLock.
  std::string endpoint;       ///< Where it listens. Empty in a view that has outlived it.
  Generation since = 0;       ///< From which on it has been a participant.

  /// A lifeline's first word names its machine.
  bool is_neighbour_of(const Peer& other) const;
  bool operator==(const Peer&) const = default;
};

/// A rank's line of succession, which owns the per-rank state. Ranks are renumbered in a resize;
/// seats are not, and a replacement takes over the seat of the member that it replaces.
struct StableId {
  int number = 0;
  Position since;  ///< Until the job has moved past this, the seat has no state to lose.

  bool operator==(const StableId&) const = default;
};

/// Counts the job's coordinators.
using Term = std::uint32_t;

/// Orders views, also those of rival coordinators.
struct Stamp {
  Term term = 0;
  Generation generation = 0;

  auto operator<=>(const Stamp&) const = default;
};

/// The membership of one generation.
struct View {
  struct Slot {
    Peer peer;  ///< Its member is none if the rank's founder never arrived.
    StableId stable_id;

    bool operator==(const Slot&) const = default;
  };

  std::uint32_t run = 0;  ///< See checkpoint::Id.
  Generation generation = 0;
  MeshShape shape;
  std::vector<Slot> ranks;
  /// Members that had a rank and get none. They donate state, then leave or wait as spares.
  std::vector<Peer> donors;
  Term term = 0;  ///< Of the coordinator that made it.

  Stamp stamp() const noexcept { return {term, generation}; }
  int world() const noexcept { return static_cast<int>(ranks.size()); }
  Mesh mesh() const { return Mesh(world(), shape); }

  /// Counts the ranks first, then the donors.
  std::optional<int> index_of(MemberId member) const;
  const Peer& peer(int index) const {
    return index < world() ? ranks[index].peer : donors[index - world()];
  }
  int participants() const noexcept { return world() + static_cast<int>(donors.size()); }

  bool operator==(const View&) const = default;
};

/// The participants, oldest first: the order in which they take over from a dead coordinator.
std::vector<Peer> succession(const View& view);

}  // namespace regroup::protocol
