#pragma once

#include <list>
#include <string>

#include "src/base/foreign_launchers.hpp"
#include "src/base/network_interface.hpp"

namespace regroup {

/// A port that stays reserved until the test ends, so that no other test's connection takes it.
inline int reserve_port() {
  static std::list<ReservedPort> ports;
  return ports.emplace_back().number();
}

/// A MASTER_PORT for a launcher, whose coordinator listens on that port's companion.
inline std::string reserve_master_port() {
  const int reserved = reserve_port();
  return std::to_string(2 * reserved - companion_port(static_cast<std::uint16_t>(reserved)));
}

}  // namespace regroup
