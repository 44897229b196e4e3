#pragma once

#include <cstdint>
#include <set>
#include <vector>

/// UCX opens its descriptors without close-on-exec, so a worker's child would keep a dead worker's
/// connections open. These find them and set the flag.
namespace regroup::transport {

using Port = std::uint16_t;

/// This process's descriptors that a program which it executes would inherit, in order.
std::vector<int> inheritable_descriptors();

/// Sets the flag on those that are not in `before`. Returns the ports on which any of them listen.
std::vector<Port> close_new_descriptors_on_exec(const std::vector<int>& before);

/// Sets the flag on sockets that were accepted on one of `own`, or connected to one of `peers`.
void close_connections_on_exec(const std::vector<Port>& own, const std::set<Port>& peers);

/// Those of `peers` to which some socket is connected.
std::set<Port> still_connected(const std::set<Port>& peers);

/// Makes sends fail on those of the same sockets that are full.
void shut_down_full_connections(const std::vector<Port>& own, const std::set<Port>& peers);

}  // namespace regroup::transport
