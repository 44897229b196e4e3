#include "tests/chaos/hosts.hpp"

#include <fmt/core.h>

#include <iostream>
#include <stdexcept>

#include "src/base/posix.hpp"

namespace regroup::chaos {
namespace {

constexpr const char* find_system_programs = "PATH=$PATH:/usr/sbin:/sbin\n";

}  // namespace

std::optional<std::string> Hosts::obstacle() {
  const Folder folder;
  Process probe({"sh", "-ec",
                 fmt::format("{}ip netns add $0; trap 'ip netns delete $0' EXIT\n"
                             "ip -n $0 link add switch type bridge\n"
                             "ip -n $0 link add one type veth peer name other\n"
                             "ip netns exec $0 nft add table inet faults",
                             find_system_programs),
                 "regroup-" + random_key().substr(0, 8)},
                {}, folder);
  if (probe.wait() == 0) return std::nullopt;
  return "network namespaces need root, iproute2 and nftables: " + probe.output();
}

Hosts::Hosts(int count, bool ipv6)
    : count_(count), ipv6_(ipv6), prefix_("regroup-" + random_key().substr(0, 8) + "-") {
  std::string script;
  for (int host = bridge; host < count_; ++host) {
    script += fmt::format("ip netns add {0}; ip -n {0} link set lo up\n", name(host));
    if (host == bridge) {
      script += fmt::format("ip -n {} link add switch type bridge mcast_snooping 0\n", name(host));
    } else {
      script += fmt::format(
          "ip -n {0} link add port{2} type veth peer name wire netns {1}\n"
          "ip -n {0} link set port{2} master switch up\n",
          name(bridge), name(host), host);
    }
    script += add_address(host, host == bridge ? "switch" : "wire");
    script += fmt::format(
        "ip netns exec {} nft 'add table inet faults; "
        "add chain inet faults input {{ type filter hook input priority 0; }}'\n",
        name(host));
  }
  try {
    run(script);
  } catch (...) {
    remove();
    throw;
  }
}

Hosts::~Hosts() { remove(); }

std::string Hosts::ip(int host) const {
  return fmt::format("{}{}", ipv6_ ? "fd00:7::" : "10.77.0.", host + 2);
}

Words Hosts::on(int host) const {
  // UCX_NET_DEVICES is removed, because the library must find the interface by itself.
  return {"env",   "-u",   "UCX_NET_DEVICES", fmt::format("REGROUP_HOST_ID=host{}", host), "ip",
          "netns", "exec", name(host)};
}

std::string Hosts::add_address(int host, const std::string& device) const {
  return fmt::format("ip -n {0} address add {1}/{2} dev {3}; ip -n {0} link set {3} up\n",
                     name(host), ip(host), ipv6_ ? "64 nodad" : "24", device);
}

std::string Hosts::rule(int from, int to, const char* verdict) const {
  // TCP resets are let through. Otherwise a rejection would never reach the sender.
  const char* spared = verdict == std::string_view(drop) ? "" : "tcp flags '&' rst == 0";
  return fmt::format("ip netns exec {} nft add rule inet faults input {} saddr {} {} {}\n",
                     name(to), ipv6_ ? "ip6" : "ip", ip(from), spared, verdict);
}

void Hosts::block(int from, int to, const char* verdict) const { run(rule(from, to, verdict)); }

void Hosts::isolate(int host, const char* verdict) const {
  std::string script;
  for (int other = bridge; other < count_; ++other) {
    if (other != host) script += rule(host, other, verdict) + rule(other, host, verdict);
  }
  run(script);
}

void Hosts::black_out(const char* verdict) const {
  std::string script;
  for (int from = 0; from < count_; ++from) {
    for (int to = 0; to < count_; ++to) script += from == to ? "" : rule(from, to, verdict);
  }
  run(script);
}

void Hosts::heal() const {
  std::string script;
  for (int host = bridge; host < count_; ++host) {
    script += fmt::format("ip netns exec {} nft flush chain inet faults input\n", name(host));
  }
  run(script);
}

void Hosts::run(const std::string& script) const {
  Process shell({"sh", "-ec", find_system_programs + script}, {}, folder_);
  if (shell.wait() != 0) throw std::runtime_error("cannot change the network: " + shell.output());
}

void Hosts::remove() const noexcept {
  try {
    std::string script;
    for (int host = bridge; host < count_; ++host) {
      script += fmt::format("ip netns delete {} || true\n", name(host));
    }
    run(script);
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
  }
}

}  // namespace regroup::chaos
