#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "src/base/posix.hpp"

// Message sockets between processes of one user on one machine. Their names lie in Linux's abstract
// namespace, so no file is left behind. Nothing here blocks, unless it takes a timeout.
namespace regroup::unix_socket {

/// Throws std::system_error.
Fd listen(std::string_view name, int backlog);

/// These return an empty Fd on failure. accept() turns the processes of other users away.
Fd connect(std::string_view name);
Fd accept(const Fd& listener);

std::optional<int> peer_pid(const Fd& socket);

/// Sends a message that is not empty, with a duplicate of `file` if that is given.
bool send(const Fd& socket, std::string_view message, const Fd* file = nullptr);

/// Returns nothing if no message is waiting, and an empty string if the other end has closed. A
/// message has 4 KiB at most. A descriptor that comes with it goes to `file`.
std::optional<std::string> receive(const Fd& socket, Fd* file = nullptr);

/// Waits for poll(2)'s `events`, or for the other end to close. Returns false after `timeout_ms`.
bool await(const Fd& socket, short events, int timeout_ms);

}  // namespace regroup::unix_socket
