#pragma once

#include <functional>
#include <string>
#include <vector>

#include "recovery/state/state_table.hpp"
#include "regroup/group.hpp"

namespace regroup {

/// Gives the group with the name that a state was declared on.
using GroupOf = std::function<Group(const std::string& name)>;

/// A replica range of this member that differs from another member's copy of the same range.
struct Difference {
  enum class Verdict : std::uint8_t {
    upheld,    ///< A majority of the copies agree with this member's.
    outvoted,  ///< A majority agree with each other, but not with this member's.
    disputed,  ///< No value has a majority.
  };

  StateEntry* entry = nullptr;
  ReplicaRange* replica = nullptr;
  Verdict verdict = Verdict::disputed;
};

/// Compares every copy that this member holds with the other members' copies, by the checksums of
/// their last update. That finds what a copy's own checksums cannot: an update that was computed
/// differently on one member. Per-rank state is not compared. Every rank of the world must call it.
std::vector<Difference> compare_copies(StateTable& table, const GroupOf& group_of);

/// Each of the `holders` has bad blocks in its copy of one state, which here is `replica`. Returns
/// whether separate hardware faults explain that: a page is lost, or the copies differ in a few
/// bytes. A program's write leaves them alike, or else far apart. It is a collective.
bool are_separate_faults(const ReplicaRange& replica, const Group& holders);

}  // namespace regroup
