#include "adapters/weight_sync/settings.hpp"

#include <algorithm>

#include "recovery/control/connection.hpp"
#include "recovery/control/tls.hpp"
#include "src/base/check.hpp"
#include "src/base/foreign_launchers.hpp"
#include "src/base/posix.hpp"
#include "src/base/units.hpp"
#include "src/base/user_key.hpp"

namespace regroup::sync {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t most_public_addresses = 16;
constexpr int most_copies = 16;
constexpr std::size_t most_prefixes = 256;

/// Reads only the key and the transport. Options::from_environment() would also read RANK and
/// WORLD_SIZE, which in a receiver's process belong to the inference engine.
Options defaults() {
  Options options;
  for (const OptionSpec& spec : option_specs()) {
    if (spec.variable.starts_with("REGROUP_JOB_KEY") || spec.variable == "REGROUP_TRANSPORT") {
      spec.set_from_variable(options, read_variable(spec.variable));
    }
  }
  return options;
}

void validate(const SyncOptions& options) {
  require(options.timeout >= 100ms && options.timeout <= 24h,
          "weight sync's timeout is {}, not 100 ms to 24 h", format_duration(options.timeout));
  require(options.copies >= 1 && options.copies <= most_copies,
          "weight sync keeps 1 to {} copies, not {}", most_copies, options.copies);
  require(options.first_layer >= 0, "the first layer cannot be {}", options.first_layer);
  require(options.prefixes.size() <= most_prefixes && std::ranges::count(options.prefixes, "") == 0,
          "weight sync takes at most {} prefixes, none of them empty", most_prefixes);
}

}  // namespace

Settings::Settings(const SyncOptions& options)
    : address(options.address), timeout(options.timeout) {
  validate(options);
  const Options environment = defaults();
  key = options.key.value_or(environment.job_key);
  check_job_key(key);
  id = std::stoull(sign(key.empty() ? user_key() : key, "weights").substr(0, 16), nullptr, 16);
  if (options.transport.value_or(environment.transport) != Transport::ucx) machine = machine_id();

  for (std::size_t at = 0; at <= address.size();) {
    require(public_addresses.size() < most_public_addresses,
            "weight sync takes at most {} addresses", most_public_addresses);
    const std::size_t end = std::min(address.find(',', at), address.size());
    public_addresses.push_back(
        resolve(parse_address(trim(std::string_view(address).substr(at, end - at))), key));
    require(public_addresses.back().port != 0, "weight sync's address needs a port other than 0");
    if (!route) route = interface_towards(public_addresses.back().host);
    at = end + 1;
  }
}

std::unique_ptr<transport::Network> Settings::start_network() const {
  if (!route && !machine.empty()) return nullptr;
  return transport::Network::start_ucx(id, route.value_or(NetworkInterface::loopback()));
}

Clock::time_point deadline_after(Duration max_wait) {
  return Clock::now() + std::clamp<Duration>(max_wait, 0s, std::chrono::years(100));
}

}  // namespace regroup::sync
