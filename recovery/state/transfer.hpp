#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "recovery/state/state_table.hpp"
#include "regroup/group.hpp"
#include "src/base/fault_latch.hpp"

namespace regroup {

/// Lets large transfers go from device to device. Ranks are those of the repair's group.
struct DeviceRoute {
  /// Whether a transfer with that peer may use NCCL. Both ends must get the same answer.
  std::function<bool(Rank peer)> reaches;
  /// Called once, before anything moves, with the peers for which NCCL will be used.
  std::function<void(std::span<const Rank> peers)> connect;
};

/// The least that two members move over NCCL. Less is not worth a communicator.
inline constexpr std::size_t least_device_transfer = std::size_t{64} << 20;

/// The repair stage of a recovery. Sends what `transfers` ask of this member, and fills every
/// replica range that the table's layout wants, from incoming transfers and from the member's old
/// ranges. A block counts as good only once it is verified. `group` holds all participants of
/// `view`. Returns the number of bytes received.
///
/// Throws StepAborted on a fault. The member then still has a good copy of every block that it had.
std::uint64_t transfer_state(StateTable& table, std::span<const protocol::Transfer> transfers,
                             const protocol::View& view, const Group& group, FaultLatch& latch,
                             const std::optional<DeviceRoute>& route = {});

}  // namespace regroup
