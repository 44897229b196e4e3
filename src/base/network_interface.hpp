#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "src/base/posix.hpp"

namespace regroup {

struct NetworkInterface {
  std::string name;
  std::string ip;

  static NetworkInterface loopback() { return {"lo", "127.0.0.1"}; }
  bool ipv6() const noexcept { return ip.find(':') != std::string::npos; }
};

/// The interface through which this machine reaches `host`, a name or an IP address. Empty if that
/// is the loopback interface. Sends nothing to `host`. Throws UsageError if `host` is unknown, and
/// std::system_error if there is no route.
std::optional<NetworkInterface> interface_towards(const std::string& host);

/// A TCP port for a server that starts later, perhaps in another process. While this object lives,
/// the kernel gives the port to no socket that asks for any port, as every client's does. A server
/// can take it with SO_REUSEADDR, which ours, PyTorch's and etcd's set.
class ReservedPort {
 public:
  /// Any free port. Throws std::system_error.
  ReservedPort();
  std::uint16_t number() const noexcept { return number_; }

 private:
  Fd socket_;  ///< Bound, but not listening.
  std::uint16_t number_ = 0;
};

}  // namespace regroup
