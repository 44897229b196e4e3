#include "src/base/network_interface.hpp"

#include <ifaddrs.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <memory>

#include "src/base/check.hpp"
#include "src/base/posix.hpp"
#include "src/base/units.hpp"

namespace regroup {
namespace {

/// The address as text. Empty unless it is IPv4 or IPv6.
std::string ip_of(const sockaddr* address) {
  if (address == nullptr) return {};
  std::array<char, NI_MAXHOST> text{};
  const socklen_t bytes =
      address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  ::getnameinfo(address, bytes, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

/// The local address on the route to `target`, or empty if there is no route. Connecting a datagram
/// socket only looks the route up, and sends nothing.
std::string source_ip(const addrinfo& target) {
  const Fd socket(::socket(target.ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage storage{};
  auto* source = reinterpret_cast<sockaddr*>(&storage);
  socklen_t bytes = sizeof storage;
  const bool routed = socket && ::connect(socket.get(), target.ai_addr, target.ai_addrlen) == 0 &&
                      ::getsockname(socket.get(), source, &bytes) == 0;
  return routed ? ip_of(source) : "";
}

std::string interface_with(const std::string& ip) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) throw_errno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    if (ip_of(each->ifa_addr) == ip) return each->ifa_name;
  }
  errno = ENODEV;
  throw_errno("cannot find the network interface of " + ip);
}

}  // namespace

std::optional<NetworkInterface> interface_towards(const std::string& host) {
  const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_DGRAM};
  addrinfo* first = nullptr;
  const int error = ::getaddrinfo(host.c_str(), "9", &hints, &first);
  require(error == 0, "cannot resolve {}: {}", quote(host), ::gai_strerror(error));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, ::freeaddrinfo);
  for (const addrinfo* target = first; target != nullptr; target = target->ai_next) {
    const std::string ip = source_ip(*target);
    if (ip == "::1" || ip.starts_with("127.")) return std::nullopt;
    if (!ip.empty()) return NetworkInterface{interface_with(ip), ip};
  }
  throw_errno("cannot reach " + quote(host));
}

ReservedPort::ReservedPort() : socket_(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  sockaddr_in storage{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_ANY)}};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t bytes = sizeof storage;
  const int on = 1;
  if (!socket_ || ::setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      ::bind(socket_.get(), address, bytes) != 0 ||
      ::getsockname(socket_.get(), address, &bytes) != 0) {
    throw_errno("cannot find a free port");
  }
  number_ = ntohs(storage.sin_port);
}

}  // namespace regroup
