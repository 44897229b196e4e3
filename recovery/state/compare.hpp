#pragma once

#include <string>
#include <vector>

#include "recovery/state/state_table.hpp"
#include "regroup/group.hpp"

namespace regroup {

/// Gives the group with the name that a state was declared on.
using GroupOf = std::function<Group(const std::string& name)>;

/// A copy of this member's that some twin contradicts.
struct Difference {
  enum class Verdict : std::uint8_t { upheld, outvoted, disputed };

  StateEntry* entry = nullptr;
  ReplicaRange* piece = nullptr;
  Verdict verdict = Verdict::disputed;  ///< Of the majority of the copies, if there is one.
};

/// Compares every copy that this member holds with its twins, by the checksums of their last
/// update. That finds what no copy can tell of itself: an update that was computed differently.
/// A collective of the world.
std::vector<Difference> compare_copies(StateTable& table, const GroupOf& group_of);

}  // namespace regroup
