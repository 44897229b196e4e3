#pragma once

#include <optional>
#include <string>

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

/// A loopback port that was free a moment ago. Throws std::system_error.
int free_port();

}  // namespace regroup
