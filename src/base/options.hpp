#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "regroup/options.hpp"

namespace regroup {

/// One option as the environment and the launcher's command line spell it. The specs are made from
/// the table in regroup/detail/option_table.hpp.
struct OptionSpec {
  std::string_view variable;
  std::string_view flag;  ///< As in "--op-timeout". Empty if the launcher has no such flag.
  std::string_view help;
  /// Parses `text` into the option's field. Throws UsageError if the text is malformed or out of
  /// range. The message quotes the text, and the caller adds the name of the variable or flag.
  std::function<void(Options& options, std::string_view text)> set;

  /// Like `set`, but the message names the variable, and empty text changes nothing.
  void set_from_variable(Options& options, std::string_view text) const;
};

/// Every option that has a variable, in the order in which the options must be set. Any thread.
std::span<const OptionSpec> option_specs();

/// Like Options::from_environment(), but the variables in `overrides` take precedence.
Options read_options(std::map<std::string_view, std::string> overrides);

/// Throws UsageError for a field outside its limits, or for fields that contradict each other.
/// Options::from_environment() does not validate, because its caller may still change fields.
void validate(const Options& options);

/// The words for HIGH_AVAILABILITY, as in "dump,retry". Strategies::parse() reads them back.
std::string to_string(const Strategies& strategies);

struct Address {
  std::string host;
  std::uint16_t port = 0;
};

/// Reads a host name or an IP address, and drops an IPv6 address's brackets. Throws UsageError.
std::string parse_host(std::string_view text);

/// Reads "HOST:PORT" or "[IPV6]:PORT", and looks nothing up. Throws UsageError.
Address parse_address(std::string_view text);
std::string to_string(const Address& address);

/// Judges by the spelling of `host` alone. No name is looked up.
bool is_loopback(std::string_view host);

/// Throws UsageError for a key so short that it could be guessed. An empty key means "no key".
void check_job_key(std::string_view key);

struct EtcdUrl {
  std::vector<Address> endpoints;
  std::string job;
};

/// Reads "etcd://HOST:PORT[,HOST:PORT...]/JOB". Throws UsageError.
EtcdUrl parse_etcd_url(std::string_view text);

/// Logs a warning, with the nearest known name, for each REGROUP_* variable that Regroup does not
/// read. Only the first call in a process does anything. Any thread.
void warn_of_unknown_variables();

}  // namespace regroup
