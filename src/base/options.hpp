#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "regroup/options.hpp"

namespace regroup {

/// One option, as the environment and the launcher's command line spell it.
struct OptionSpec {
  std::string_view variable;
  std::string_view flag;  ///< As in "--op-timeout"; empty if the launcher has none for it.
  std::string_view help;
  /// Throws UsageError for a value that it cannot read or that is out of range. The message names
  /// the value, and leaves it to the caller to name the variable or flag.
  void (*set)(Options& options, std::string_view text);
};

/// Every option, in the order in which they must be set.
std::span<const OptionSpec> option_specs();

/// Options::from_environment(), as if these variables were set too.
Options read_options(std::map<std::string_view, std::string> overrides);

/// Throws UsageError for a field outside its limits, or fields that contradict each other.
/// Options::from_environment() does not call it, since its caller may still change some.
void validate(const Options& options);

/// The words for HIGH_AVAILABILITY, as in "dump,retry". Strategies::parse() reads them back.
std::string to_string(const Strategies& strategies);

struct Address {
  std::string host;
  std::uint16_t port = 0;
};

/// Reads a name or an IP address, and drops the brackets of an IPv6 one. Throws UsageError.
std::string parse_host(std::string_view text);

/// Reads "HOST:PORT" or "[IPV6]:PORT", and looks nothing up. Throws UsageError.
Address parse_address(std::string_view text);
std::string to_string(const Address& address);

/// By its spelling alone: no name is looked up.
bool is_loopback(std::string_view host);

/// Throws UsageError for a key so short that it could be guessed. An empty one stands for none.
void check_job_key(std::string_view key);

struct EtcdUrl {
  std::vector<Address> endpoints;
  std::string job;
};

/// Reads "etcd://HOST:PORT[,HOST:PORT...]/JOB". Throws UsageError.
EtcdUrl parse_etcd_url(std::string_view text);

/// Logs a warning, with the nearest known name, for each REGROUP_* variable that means nothing.
/// Only the first call in a process does so. Any thread.
void warn_of_unknown_variables();

}  // namespace regroup
