#include "src/base/options.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <type_traits>

#include "src/base/check.hpp"
#include "src/base/units.hpp"

namespace regroup {
namespace {

using namespace std::chrono_literals;

// Limits. The setters and validate() share them.

struct Count {
  std::int64_t min;
  std::int64_t max;

  std::int64_t parse(std::string_view text) const { return parse_integer(text, min, max); }
  void check(std::int64_t value) const {
    require(value >= min && value <= max, "{} is not between {} and {}", value, min, max);
  }
};

struct Time {
  Duration min;
  Duration max;

  Duration parse(std::string_view text) const {
    const Duration value = parse_duration(text);
    check(value);
    return value;
  }
  void check(Duration value) const {
    require(value >= min && value <= max, "{} is not between {} and {}", format_duration(value),
            format_duration(min), format_duration(max));
  }
};

struct Text {
  std::size_t max_bytes;

  std::string parse(std::string_view text) const {
    text = trim(text);
    check(text);
    return std::string(text);
  }
  // The message leaves the text out, because it may be the job's key.
  void check(std::string_view text) const {
    require(text.size() <= max_bytes, "it has {} bytes, and the limit is {}", text.size(),
            max_bytes);
  }
};

constexpr Count rank_limits{0, max_ranks - 1};
constexpr Count world_limits{1, max_ranks};
constexpr Count max_world_limits{0, max_ranks};
constexpr Count port_limits{1, 65'535};
constexpr Count replica_limits{1, 16};
constexpr Count interval_limits{0, 1'000'000'000'000};
constexpr Count keep_limits{1, 1'000'000};
// The ceiling keeps a deadline's arithmetic far from overflow.
constexpr Time wait_limits{1ms, 365 * 24h};
constexpr Time heartbeat_limits{10ms, wait_limits.max};
constexpr Text name_limits{255};
constexpr Text long_limits{4'000};

template <auto field, const auto& limits>
void set(Options& options, std::string_view text) {
  using Field = std::remove_reference_t<decltype(options.*field)>;
  options.*field = static_cast<Field>(limits.parse(text));
}

void set_strategies(Options& options, std::string_view text) {
  options.strategies = Strategies::parse(text);
}

void set_transport(Options& options, std::string_view text) {
  const std::string word = to_lower(trim(text));
  require(word == "ucx" || word == "auto" || word == "automatic", "{} is not auto or ucx",
          quote(text));
  options.transport = word == "ucx" ? Transport::ucx : Transport::automatic;
}

template <bool Options::*field>
void set_switch(Options& options, std::string_view text) {
  const std::string word = to_lower(trim(text));
  const bool on = word == "on" || word == "1" || word == "true" || word == "yes";
  require(on || word == "off" || word == "0" || word == "false" || word == "no",
          "{} is neither on nor off", quote(text));
  options.*field = on;
}

template <std::filesystem::path Options::*field>
void set_folder(Options& options, std::string_view text) {
  std::string path = long_limits.parse(text);
  // No shell expands the tilde in --checkpoint-dir=~/saved, or in a file of variables.
  const char* home = std::getenv("HOME");
  if (home != nullptr && (path == "~" || path.starts_with("~/"))) path.replace(0, 1, home);
  options.*field = path;
}

void set_coordinator(Options& options, std::string_view text) {
  options.coordinator = to_string(parse_address(text));
}

void set_rendezvous(Options& options, std::string_view text) {
  options.rendezvous = long_limits.parse(text);
  parse_etcd_url(options.rendezvous);
}

void set_job_key_from_file(Options& options, std::string_view text) {
  const std::string path = long_limits.parse(text);
  std::ifstream file(path);
  std::string contents(long_limits.max_bytes, '\0');
  file.read(contents.data(), std::ssize(contents));
  require(file.is_open() && !file.bad(), "cannot read {}", quote(path));
  contents.resize(file.gcount());
  require(!contents.starts_with("\xff\xfe") && !contents.starts_with("\xfe\xff"),
          "{} begins with the byte-order mark of UTF-16; save it as ASCII or UTF-8", quote(path));
  options.job_key = name_limits.parse(contents);
  require(!options.job_key.empty(), "{} is empty", quote(path));
}

void set_world_size(Options& options, std::string_view text) {
  set<&Options::world_size, world_limits>(options, text);
  options.master = "127.0.0.1:29500";
}

// Other software sets these two as well, so they mean nothing to us without WORLD_SIZE.

void set_master_host(Options& options, std::string_view text) {
  if (options.master.empty()) return;
  options.master = to_string(Address{parse_host(text), parse_address(options.master).port});
}

void set_master_port(Options& options, std::string_view text) {
  if (options.master.empty()) return;
  const auto port = static_cast<std::uint16_t>(port_limits.parse(text));
  options.master = to_string(Address{parse_address(options.master).host, port});
}

constexpr auto specs = std::to_array<OptionSpec>({
    {"HIGH_AVAILABILITY", "", "Comma list of dump, retry, recover, elastic-training (default all)",
     set_strategies},
    {"REGROUP_COORDINATOR", "--coordinator", "HOST:PORT of a coordinator that already runs",
     set_coordinator},
    {"REGROUP_RENDEZVOUS", "--rendezvous",
     "etcd://HOST:PORT[,...]/JOB, through which the members elect a coordinator", set_rendezvous},
    {"REGROUP_ETCD_CA", "--etcd-ca", "PEM file of the authority that signed etcd's certificate",
     set<&Options::etcd_ca, long_limits>},
    {"REGROUP_ETCD_CERT", "--etcd-cert", "PEM file of the client certificate for etcd",
     set<&Options::etcd_cert, long_limits>},
    {"REGROUP_ETCD_KEY", "--etcd-key", "PEM file of that certificate's key",
     set<&Options::etcd_key, long_limits>},
    {"REGROUP_JOB_KEY_FILE", "--job-key-file", "File that holds the job's key",
     set_job_key_from_file},
    {"REGROUP_JOB_KEY", "", "Keeps members of other jobs out", set<&Options::job_key, name_limits>},
    {"REGROUP_HOST_ID", "", "This member's fault domain (default: the machine's name)",
     set<&Options::host, name_limits>},
    {"REGROUP_DEVICE_ID", "", "Names this member's device", set<&Options::device, name_limits>},
    {"REGROUP_RUN_DIR", "", "Folder for the job's journal and flight recorders",
     set_folder<&Options::run_dir>},
    {"REGROUP_TRANSPORT", "", "auto, or ucx for local traffic too (default auto)", set_transport},
    {"REGROUP_INJECT", "", "Faults to inject, as in kill@rank=2,step=80,point=vote",
     set<&Options::inject, long_limits>},
    {"REGROUP_REPLICAS", "--replicas", "Copies of each shard of state (default 2)",
     set<&Options::replicas, replica_limits>},
    {"REGROUP_MIN_WORLD_SIZE", "--min-world-size", "Never shrink below this many ranks (default 1)",
     set<&Options::min_world_size, world_limits>},
    {"REGROUP_MAX_WORLD_SIZE", "--max-world-size",
     "Never grow past this many ranks (default: the starting size)",
     set<&Options::max_world_size, max_world_limits>},
    {"REGROUP_HEARTBEAT_TIMEOUT", "--heartbeat-timeout",
     "Evict a member that is silent for this long (default 5s)",
     set<&Options::heartbeat_timeout, heartbeat_limits>},
    {"REGROUP_OP_TIMEOUT", "--op-timeout", "Longest wait in one operation (default 10min)",
     set<&Options::op_timeout, wait_limits>},
    {"REGROUP_JOIN_TIMEOUT", "--join-timeout",
     "Longest wait for the first workers, or for a replacement (default 10min)",
     set<&Options::join_timeout, wait_limits>},
    {"REGROUP_GRACE_PERIOD", "--grace-period",
     "Time from a request to stop until the exit (default 30s)",
     set<&Options::grace_period, wait_limits>},
    {"REGROUP_CHECKPOINT_DIR", "--checkpoint-dir", "Folder to save checkpoints in, and resume from",
     set_folder<&Options::checkpoint_dir>},
    {"REGROUP_CHECKPOINT_EVERY", "--checkpoint-every",
     "Steps between checkpoints (default 0: only when the job stops early)",
     set<&Options::checkpoint_every, interval_limits>},
    {"REGROUP_CHECKPOINT_KEEP", "--checkpoint-keep", "Complete checkpoints to keep (default 3)",
     set<&Options::checkpoint_keep, keep_limits>},
    {"REGROUP_VERIFY_STATE", "--verify-state",
     "on or off: whether protected state is checked for silent damage (default on)",
     set_switch<&Options::verify_state>},
    {"REGROUP_COMPARE_EVERY", "--compare-every",
     "Steps between comparisons of the copies of state (default 100; 0: never)",
     set<&Options::compare_every, interval_limits>},
    {"REGROUP_ORDERED_REDUCTIONS", "--ordered-reductions",
     "on or off: whether floating-point sums on a device give the host's bits (default off)",
     set_switch<&Options::ordered_reductions>},
    {"REGROUP_REPLACE_STRAGGLERS", "--replace-stragglers",
     "on or off: whether a spare takes the rank of a member that is steadily late (default off)",
     set_switch<&Options::replace_stragglers>},
    {"RANK", "", "This member's rank at the start", set<&Options::rank, rank_limits>},
    {"WORLD_SIZE", "", "The number of ranks at the start", set_world_size},
    {"MASTER_ADDR", "", "The host of rank 0 (default 127.0.0.1)", set_master_host},
    {"MASTER_PORT", "", "The port on which rank 0 listens (default 29500)", set_master_port},
});

struct OptionalAddress {
  static void check(std::string_view text) {
    if (!text.empty()) parse_address(text);
  }
};

struct OptionalEtcdUrl {
  static void check(std::string_view text) {
    if (!text.empty()) parse_etcd_url(text);
  }
};

void check_field(std::string_view name, const auto& limits, const auto& value) {
  try {
    limits.check(value);
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("Options::{}: {}", name, error.what()));
  }
}

void check_limits(const Options& options) {
  check_field("coordinator", OptionalAddress{}, options.coordinator);
  check_field("master", OptionalAddress{}, options.master);
  check_field("rendezvous", OptionalEtcdUrl{}, options.rendezvous);
  check_field("job_key", name_limits, options.job_key);
  check_job_key(options.job_key);
  check_field("world_size", world_limits, options.world_size);
  check_field("rank", rank_limits, options.rank.value_or(0));
  check_field("host", name_limits, options.host);
  check_field("device", name_limits, options.device);
  check_field("run_dir", long_limits, options.run_dir.native());
  check_field("replicas", replica_limits, options.replicas);
  check_field("min_world_size", world_limits, options.min_world_size);
  check_field("max_world_size", max_world_limits, options.max_world_size);
  check_field("heartbeat_timeout", heartbeat_limits, options.heartbeat_timeout);
  check_field("op_timeout", wait_limits, options.op_timeout);
  check_field("join_timeout", wait_limits, options.join_timeout);
  check_field("grace_period", wait_limits, options.grace_period);
  check_field("checkpoint_dir", long_limits, options.checkpoint_dir.native());
  check_field("checkpoint_every", interval_limits, options.checkpoint_every);
  check_field("compare_every", interval_limits, options.compare_every);
  check_field("checkpoint_keep", keep_limits, options.checkpoint_keep);
  check_field("inject", long_limits, options.inject);
}

}  // namespace

bool is_loopback(std::string_view host) {
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

void check_job_key(std::string_view key) {
  constexpr std::size_t least_bytes = 16;
  require(key.empty() || key.size() >= least_bytes,
          "the job's key has {} bytes, and needs {} or more; `openssl rand -hex 32` makes one",
          key.size(), least_bytes);
}

std::span<const OptionSpec> option_specs() { return specs; }

void validate(const Options& options) {
  check_limits(options);
  require(options.checkpoint_every == 0 || !options.checkpoint_dir.empty(),
          "a checkpoint every {} steps needs a folder: give --checkpoint-dir or "
          "REGROUP_CHECKPOINT_DIR",
          options.checkpoint_every);
  require(options.max_world_size == 0 || options.min_world_size <= options.max_world_size,
          "the minimum world size, {}, is above the maximum, {}", options.min_world_size,
          options.max_world_size);
  require(options.etcd_cert.empty() == options.etcd_key.empty() &&
              (options.etcd_cert.empty() || !options.etcd_ca.empty()),
          "a client certificate for etcd needs all of --etcd-ca, --etcd-cert and --etcd-key");
  const bool can_find_others =
      !options.rendezvous.empty() || !options.coordinator.empty() || !options.master.empty();
  if (!options.rank) {
    // A latecomer need not know the world's size.
    require(can_find_others, "a member with no rank needs the address of a coordinator");
    return;
  }
  require(*options.rank < options.world_size, "rank {} is not below the world size, {}",
          *options.rank, options.world_size);
  require(options.world_size == 1 || can_find_others,
          "a job of {} ranks needs the address of a coordinator or of rank 0", options.world_size);
  require(options.min_world_size <= options.world_size,
          "the job starts with {} ranks, below its minimum world size of {}", options.world_size,
          options.min_world_size);
  require(options.max_world_size == 0 || options.world_size <= options.max_world_size,
          "the job starts with {} ranks, above its maximum world size of {}", options.world_size,
          options.max_world_size);
}

Strategies Strategies::parse(std::string_view words) {
  std::optional<Strategies> chosen;
  while (!words.empty()) {
    const std::size_t end = std::min(words.find(','), words.size());
    const std::string_view typed = trim(words.substr(0, end));
    words.remove_prefix(std::min(end + 1, words.size()));
    if (typed.empty()) continue;

    std::string word = to_lower(typed);
    std::erase_if(word, [](char c) { return c == ' ' || c == '-' || c == '_'; });
    if (!chosen) chosen = Strategies{.retry = false, .recover = false, .elastic = false};
    if (word == "retry") {
      chosen->retry = true;
    } else if (word == "recover") {
      chosen->recover = true;
    } else if (word == "elastictraining") {
      chosen->elastic = true;
    } else {
      require(word == "dump",
              "{} is not a strategy; list dump, retry, recover or elastic-training, with commas",
              quote(typed));
    }
  }
  return chosen.value_or(Strategies{});
}

std::string to_string(const Strategies& strategies) {
  std::string words = "dump";
  if (strategies.retry) words += ",retry";
  if (strategies.recover) words += ",recover";
  if (strategies.elastic) words += ",elastic-training";
  return words;
}

std::string parse_host(std::string_view text) {
  text = trim(text);
  if (text.starts_with('[') && text.ends_with(']')) text = text.substr(1, text.size() - 2);
  const auto is_foreign = [](unsigned char c) { return c <= ' ' || c == '/' || c == '['; };
  require(!text.empty() && text.size() <= name_limits.max_bytes &&
              std::ranges::none_of(text, is_foreign) && std::ranges::count(text, ':') != 1,
          "{} is not a host name or an IP address", quote(text));
  return std::string(text);
}

Address parse_address(std::string_view text) {
  text = trim(text);
  const std::size_t colon = text.rfind(':');
  const std::string_view host = text.substr(0, colon);
  require(colon != std::string_view::npos &&
              (host.find(':') == std::string_view::npos || host.ends_with(']')),
          "{} is not HOST:PORT or [IPV6]:PORT", quote(text));
  return {parse_host(host), static_cast<std::uint16_t>(port_limits.parse(text.substr(colon + 1)))};
}

EtcdUrl parse_etcd_url(std::string_view text) {
  constexpr std::string_view scheme = "etcd://";
  constexpr std::size_t most_endpoints = 16;
  const std::size_t slash = text.find('/', scheme.size());
  require(text.starts_with(scheme) && slash < text.size() - 1,
          "{} is not etcd://HOST:PORT[,HOST:PORT...]/JOB", quote(text));
  EtcdUrl url{.job = name_limits.parse(text.substr(slash + 1))};
  for (std::size_t begin = scheme.size(); begin <= slash;) {
    const std::size_t end = std::min(text.find(',', begin), slash);
    url.endpoints.push_back(parse_address(text.substr(begin, end - begin)));
    begin = end + 1;
  }
  require(url.endpoints.size() <= most_endpoints, "it names {} etcd servers, and the limit is {}",
          url.endpoints.size(), most_endpoints);
  return url;
}

std::string to_string(const Address& address) {
  return address.host.find(':') == std::string::npos
             ? fmt::format("{}:{}", address.host, address.port)
             : fmt::format("[{}]:{}", address.host, address.port);
}

}  // namespace regroup
