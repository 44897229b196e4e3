#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tests/chaos/process.hpp"

namespace regroup::chaos {

/// Network namespaces that stand in for machines, joined by a bridge in a namespace of its own.
/// Nothing touches the real machine's network, and nothing in them can reach it.
class Hosts {
 public:
  /// Use this in place of a host's number for the bridge's namespace. That namespace has an address
  /// too, for a server outside the job.
  static constexpr int bridge = -1;

  /// The reason why this machine cannot make network namespaces, if it cannot.
  static std::optional<std::string> obstacle();

  /// Throws if a command fails.
  explicit Hosts(int count, bool ipv6 = false);
  Hosts(const Hosts&) = delete;
  Hosts& operator=(const Hosts&) = delete;
  ~Hosts();

  std::string ip(int host) const;

  /// The words to put before a command to run it on that host.
  Words on(int host) const;

  // What a firewall does with a packet, in the words of nft.
  static constexpr const char* drop = "drop";
  static constexpr const char* reject = "meta l4proto tcp reject with tcp reset";

  /// From now on, `to` applies the verdict to packets from `from`.
  void block(int from, int to, const char* verdict = drop) const;

  /// Blocks both ways between `host` and everyone else.
  void isolate(int host, const char* verdict = drop) const;

  /// Blocks every link between two hosts.
  void black_out(const char* verdict) const;

  /// Removes every block.
  void heal() const;

 private:
  std::string name(int host) const { return prefix_ + std::to_string(host + 1); }
  std::string add_address(int host, const std::string& device) const;
  std::string rule(int from, int to, const char* verdict) const;
  void run(const std::string& script) const;
  void remove() const noexcept;

  const int count_;
  const bool ipv6_;
  const std::string prefix_;
  Folder folder_;
};

}  // namespace regroup::chaos
