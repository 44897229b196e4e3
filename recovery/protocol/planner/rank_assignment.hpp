#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "recovery/protocol/view.hpp"

namespace regroup::protocol {

/// A member that could get a rank in the next view.
struct Candidate {
  std::optional<ModelCoords> model_coords;  ///< Empty if it has built no model, and can take any.
  Rank rank = -1;                           ///< Its rank in the last view, or -1 for a spare.
  std::optional<Rank> initial_rank;         ///< The rank that its program started with, or prefers.
  std::string_view host = {};
};

/// The mesh, unless `shape` does not fit that many ranks.
std::optional<Mesh> mesh_if_valid(int world, const MeshShape& shape);

/// Gives ranks to candidates, in the largest world of `least` to `most` ranks that they can fill.
/// Returns the index of each rank's candidate, or nothing if there is no such world.
///
/// In a world of `full_size` ranks or more, each candidate gets its initial rank back. In a smaller
/// world of the same size as the last, every survivor keeps its rank. Otherwise intact
/// data-parallel replicas stay together, the survivors of broken replicas are combined, and spares
/// come last, beginning with those of the host that has the most candidates. A tensor-parallel
/// group that is formed anew lies on one host, if any host can fill it.
std::vector<int> assign_ranks(const MeshShape& shape, int last_world,
                              std::span<const Candidate> candidates, int least, int most,
                              int full_size);

}  // namespace regroup::protocol
