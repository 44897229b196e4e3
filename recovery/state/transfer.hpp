#pragma once

#include <cstdint>
#include <span>

#include "recovery/state/state_table.hpp"
#include "regroup/group.hpp"
#include "src/base/fault_latch.hpp"

namespace regroup {

/// The repair stage of a recovery. Sends what `transfers` ask of this member, and fills every
/// replica range that the table's layout wants, from incoming transfers and from the member's old
/// ranges. A block counts as good only once it is verified. `group` holds all participants of
/// `view`. Returns the number of bytes received.
///
/// Throws StepAborted on a fault. The member then still has a good copy of every block that it had.
std::uint64_t transfer_state(StateTable& table, std::span<const protocol::Transfer> transfers,
                             const protocol::View& view, const Group& group, FaultLatch& latch);

}  // namespace regroup
