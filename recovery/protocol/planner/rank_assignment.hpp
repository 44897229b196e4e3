#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "recovery/protocol/view.hpp"

namespace regroup::protocol {

struct Candidate {
  std::optional<ModelCoords> model_coords;  ///< None if it has built no model, and can take any.
  Rank rank = -1;                           ///< In the last view; -1 for a spare.
  std::optional<Rank> initial_rank;  ///< The rank that its program started with, or would like to.
  std::string_view host = {};
};

/// Gives ranks to candidates in the largest world, from `least` to `most` ranks, that they can
/// fill. Returns the index of each rank's candidate, or nothing if no such world exists.
///
/// In a world of `full_size` ranks or more, each candidate gets its home rank back. In a smaller
/// one of the same size as the last, every survivor stays. Otherwise whole model copies stay
/// together, survivors of broken ones combine, and spares come last, those of the fullest host
/// first. A tensor-parallel group that is formed anew lies on one host if any can staff it.
std::vector<int> stable_id(const MeshShape& shape, int last_world,
                           std::span<const Candidate> candidates, int least, int most,
                           int full_size);

}  // namespace regroup::protocol
