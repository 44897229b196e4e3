#pragma once

#include <cstdint>
#include <set>
#include <vector>

/// UCX opens its descriptors without close-on-exec, so a worker's child process would keep the
/// worker's connections open after its death, and peers would not notice the death. UCX does not
/// reveal its descriptors either, so these functions find them in /proc/self/fd.
namespace regroup::transport {

using Port = std::uint16_t;

/// This process's descriptors that lack close-on-exec, ascending.
std::vector<int> inheritable_descriptors();

/// Sets close-on-exec on every descriptor that is not in `before`, a result of
/// inheritable_descriptors(). Returns the ports on which any of them listen.
std::vector<Port> close_new_descriptors_on_exec(const std::vector<int>& before);

/// Sets close-on-exec on UCX's connections: the sockets that were accepted on one of the ports
/// `own`, or connected to one of the ports `peers`.
void close_connections_on_exec(const std::vector<Port>& own, const std::set<Port>& peers);

/// The ports in `peers` to which some socket is still connected.
std::set<Port> still_connected(const std::set<Port>& peers);

/// Shuts down those of UCX's connections whose send buffer is full, so that a blocking send on them
/// fails instead of hanging.
void shut_down_full_connections(const std::vector<Port>& own, const std::set<Port>& peers);

}  // namespace regroup::transport
