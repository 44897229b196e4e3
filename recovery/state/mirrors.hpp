#pragma once

#include "recovery/state/state_table.hpp"
#include "regroup/group.hpp"

// Per-rank state exists once, so other ranks of its group keep copies of it: the mirrors. Call
// these functions from the job's thread. Those that take `world`, a group of all ranks, are
// collectives of it. They throw StepAborted on a fault, and then leave every committed mirror as it
// was.
namespace regroup {

/// Sends this member's per-rank state to the ranks that mirror it, and receives the state that this
/// member mirrors. Call it before a vote. The mirrors change only in commit_mirrors().
void exchange_mirrors(StateTable& table, const Group& world);

/// Makes what exchange_mirrors() has received the current mirrors.
void commit_mirrors(StateTable& table);

/// Called after an update. An update may change per-rank state but may not communicate, so if a
/// rank dies before refresh_mirrors(), its changes are lost. This function guesses them where it
/// can: a rank whose state was equal to this member's at the vote has most likely changed it in the
/// same way. The mirror of such a rank is set to this member's new state, until the next exchange.
void extrapolate_mirrors(StateTable& table);

/// Sends and commits the per-rank state that has changed since it was last sent.
void refresh_mirrors(StateTable& table, const Group& world);

}  // namespace regroup
