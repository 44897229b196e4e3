#pragma once

#include "recovery/state/state_table.hpp"
#include "regroup/group.hpp"

// Per-rank state has its copies, the mirrors, on other ranks of its group. In these functions
// `lane` is the world. Those that communicate throw StepAborted on a fault, and then leave every
// mirror as it was.
namespace regroup {

/// Sends per-rank state to its mirrors, ready for commit_mirrors(). Call it before a vote.
void exchange_mirrors(StateTable& table, const Group& lane);

/// Makes what exchange_mirrors() has received the current mirrors.
void commit_mirrors(StateTable& table);

/// After an update, whose changes to per-rank state no mirror has seen. Should their owner die now,
/// they are lost. But a rank whose state was equal to this one's at the vote has most likely
/// changed it alike, so its mirror follows this member's state until refresh_mirrors() knows
/// better.
void extrapolate_mirrors(StateTable& table);

/// Brings the mirrors up to date with what the last update has changed, on all ranks.
void refresh_mirrors(StateTable& table, const Group& lane);

}  // namespace regroup
