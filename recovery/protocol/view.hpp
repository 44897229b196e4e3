#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "recovery/protocol/commit_rule.hpp"
#include "regroup/mesh.hpp"

namespace regroup::protocol {

/// Model coordinates: the part of the model that a rank works on. A program builds its model for
/// one set of coordinates, so a member keeps them for life.
struct ModelCoords {
  int tp = 0;
  int pp = 0;
  int ep = 0;
  int expert_tp = 0;

  auto operator<=>(const ModelCoords&) const = default;
};

ModelCoords model_coords_of(const Mesh& mesh, Rank rank);

/// All the model coordinates of `mesh`, in ascending order.
std::vector<ModelCoords> all_model_coords(const Mesh& mesh);

/// The address of a control endpoint, without its port.
std::string_view host_of(std::string_view endpoint);

/// Whether a control endpoint can be reached only from its own machine.
bool is_on_loopback(std::string_view endpoint);

/// A member as its peers know it.
struct Peer {
  MemberId member = MemberId::none;
  std::string host;
  std::string address;        ///< The address of its data path.
  std::string liveness_lock;  ///< Shows its death to processes on its machine. See LivenessLock.
  std::string endpoint;       ///< Its control endpoint. Empty if the member is gone from its rank.
  Generation since = 0;       ///< The generation since which it has been a participant.

  /// Compares the first words of the liveness locks, which name the machines.
  bool shares_machine_with(const Peer& other) const;
  bool operator==(const Peer&) const = default;
};

/// Identifies a rank across resizes, and owns its per-rank state. Ranks are renumbered in a resize,
/// but stable ids are not. A replacement takes over the stable id of the member that it replaces.
struct StableId {
  int number = 0;
  Position since;  ///< Until the job has moved past this position, the id has no state to lose.

  bool operator==(const StableId&) const = default;
};

/// Numbers the job's coordinators. Each successor has a higher term than its predecessor.
using Term = std::uint32_t;

/// Orders views, even those of rival coordinators.
struct Stamp {
  Term term = 0;
  Generation generation = 0;

  auto operator<=>(const Stamp&) const = default;
};

/// The membership of one generation.
struct View {
  struct Slot {
    Peer peer;  ///< Its member is none if the rank's initial member never joined.
    StableId stable_id;

    bool operator==(const Slot&) const = default;
  };

  std::uint32_t run = 0;  ///< See checkpoint::Id.
  Generation generation = 0;
  MeshShape shape;
  std::vector<Slot> ranks;
  /// Members that had a rank and get none in this view. They donate their state, and then leave or
  /// wait as spares.
  std::vector<Peer> donors;
  Term term = 0;  ///< The term of the coordinator that made the view.

  Stamp stamp() const noexcept { return {term, generation}; }
  int world() const noexcept { return static_cast<int>(ranks.size()); }
  Mesh mesh() const { return Mesh(world(), shape); }

  /// Participants are indexed with the ranks first, and then the donors.
  std::optional<int> index_of(MemberId member) const;
  const Peer& peer(int index) const {
    return index < world() ? ranks[index].peer : donors[index - world()];
  }
  /// -1 for a donor.
  Rank rank_at(int index) const noexcept { return index < world() ? index : -1; }
  bool has_rank(MemberId member) const { return index_of(member).value_or(world()) < world(); }
  int participants() const noexcept { return world() + static_cast<int>(donors.size()); }

  bool operator==(const View&) const = default;
};

/// The participants, oldest first: the order in which they take over from a dead coordinator.
std::vector<Peer> succession(const View& view);

/// What the lease store holds: the current term, and the latest generation that may have begun.
struct EpochRecord {
  Term term = 0;
  Generation generation = 0;
  std::vector<MemberId> ranks;  ///< Empty in generation 0.
  std::vector<MemberId> donors;

  static EpochRecord of(const View& view);
  /// Whether the member is a participant of that generation. Always true in generation 0.
  bool lists(MemberId member) const;
  bool operator==(const EpochRecord&) const = default;
};

}  // namespace regroup::protocol
