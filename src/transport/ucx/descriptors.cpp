#include "src/transport/ucx/descriptors.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <memory>
#include <string>

namespace regroup::transport {
namespace {

/// The port that `query`, getsockname or getpeername, gives for `fd`. 0 unless `fd` is an IP
/// socket.
Port port_of(int fd, decltype(&::getsockname) query) {
  union {
    sockaddr any;
    sockaddr_in v4;
    sockaddr_in6 v6;
  } address{};
  socklen_t size = sizeof address;
  if (query(fd, &address.any, &size) != 0) return 0;
  if (address.any.sa_family == AF_INET) return ntohs(address.v4.sin_port);
  return address.any.sa_family == AF_INET6 ? ntohs(address.v6.sin6_port) : 0;
}

bool listens(int fd) {
  int listening = 0;
  socklen_t size = sizeof listening;
  return ::getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listening, &size) == 0 && listening != 0;
}

std::vector<int> all_descriptors() {
  std::vector<int> found;
  const std::unique_ptr<DIR, int (*)(DIR*)> folder(::opendir("/proc/self/fd"), ::closedir);
  if (!folder) return found;
  while (const dirent* entry = ::readdir(folder.get())) {
    if (entry->d_name[0] != '.') found.push_back(std::stoi(entry->d_name));
  }
  return found;
}

bool connects(int fd, const std::vector<Port>& own, const std::set<Port>& peers) {
  const Port remote = port_of(fd, ::getpeername);
  return remote != 0 &&
         (peers.contains(remote) || std::ranges::count(own, port_of(fd, ::getsockname)) != 0);
}

}  // namespace

std::vector<int> inheritable_descriptors() {
  std::vector<int> found = all_descriptors();
  std::erase_if(found, [](int fd) { return ::fcntl(fd, F_GETFD) != 0; });
  std::sort(found.begin(), found.end());
  return found;
}

std::vector<Port> close_new_descriptors_on_exec(const std::vector<int>& before) {
  std::vector<Port> ports;
  for (const int fd : inheritable_descriptors()) {
    if (std::binary_search(before.begin(), before.end(), fd)) continue;
    ::fcntl(fd, F_SETFD, FD_CLOEXEC);
    const Port port = listens(fd) ? port_of(fd, ::getsockname) : 0;
    if (port != 0) ports.push_back(port);
  }
  return ports;
}

void close_connections_on_exec(const std::vector<Port>& own, const std::set<Port>& peers) {
  for (const int fd : inheritable_descriptors()) {
    if (connects(fd, own, peers)) ::fcntl(fd, F_SETFD, FD_CLOEXEC);
  }
}

std::set<Port> still_connected(const std::set<Port>& peers) {
  std::set<Port> connected;
  for (const int fd : all_descriptors()) {
    const Port remote = port_of(fd, ::getpeername);
    if (peers.contains(remote)) connected.insert(remote);
  }
  return connected;
}

void shut_down_full_connections(const std::vector<Port>& own, const std::set<Port>& peers) {
  for (const int fd : all_descriptors()) {
    pollfd writable{fd, POLLOUT, 0};
    if (connects(fd, own, peers) && ::poll(&writable, 1, 0) == 0) ::shutdown(fd, SHUT_WR);
  }
}

}  // namespace regroup::transport
