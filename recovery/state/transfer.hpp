#pragma once

#include <cstdint>
#include <span>

#include "recovery/state/state_table.hpp"
#include "regroup/group.hpp"
#include "src/base/fault_latch.hpp"

// Moving state between members. All of these throw StepAborted on a fault, and then leave every
// good block that the table had as it was.
namespace regroup {

/// Makes every piece that the table's layout wants whole, from what it holds and what `transfers`
/// bring. A block counts as good only once it is verified. Sends what `transfers` ask of it.
/// `lane` holds all of `view`'s participants. Returns the bytes received.
std::uint64_t transfer_state(StateTable& table, std::span<const protocol::Transfer> transfers,
                             const protocol::View& view, const Group& lane, FaultLatch& latch);

}  // namespace regroup
