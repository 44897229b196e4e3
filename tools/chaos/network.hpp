#pragma once

#include <span>
#include <string>
#include <vector>

#include "src/base/posix.hpp"

namespace regroup::tools::chaos {

/// Network namespaces that stand in for hosts, joined by a switch in one more. They have no names,
/// so they vanish with their last process, and nothing in them can reach the real network.
///
/// While it lives, the thread that has made it is on the switch, which no fault cuts off.
class Network {
 public:
  static constexpr int max_hosts = 200;

  /// From the first host to the second.
  using Path = std::pair<int, int>;

  /// Throws UsageError without root, iproute2 or nftables.
  explicit Network(int hosts);
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;
  ~Network();

  static std::string ip(int host);

  /// Starts a process there, with this one's environment and output.
  int start(int host, std::span<const std::string> command) const;

  /// Drops the packets on those paths, or answers them with resets.
  void block(std::span<const Path> paths, bool rejects) const;
  void heal() const;

  /// Kills all of its processes at one instant.
  void kill_processes(int host) const;

 private:
  void run(const Fd& netns, const std::string& script) const;
  int start(const Fd& netns, std::span<const std::string> command) const;

  Fd original_;
  Fd switch_;
  std::vector<Fd> hosts_;
};

}  // namespace regroup::tools::chaos
