#include "src/base/options.hpp"

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "regroup/detail/option_table.hpp"
#include "src/base/check.hpp"
#include "src/base/units.hpp"

namespace regroup {
namespace option {
namespace {

// For each kind of value in the table, check() tests a field that code may have set, and parse()
// sets a field from text. Both throw UsageError.

void check(Count limits, std::optional<std::int64_t> value) {
  if (!value) return;
  require(value >= limits.min && value <= limits.max, "{} is not between {} and {}", *value,
          limits.min, limits.max);
}

void check(Time limits, Duration value) {
  require(value >= limits.min && value <= limits.max, "{} is not between {} and {}",
          format_duration(value), format_duration(limits.min), format_duration(limits.max));
}

/// The message leaves the text out, because the text may be the job's key.
void check(Text limits, const std::string& text) {
  require(text.size() <= limits.max_bytes, "it has {} bytes, and the limit is {}", text.size(),
          limits.max_bytes);
}

void check(HostPort /*kind*/, const std::string& text) {
  if (!text.empty()) parse_address(text);
}

void check(Rendezvous /*kind*/, const std::string& text) {
  if (!text.empty()) parse_etcd_url(text);
}

void check(Keyword /*kind*/, const auto& /*value*/) {}

std::string trimmed(Text limits, std::string_view text) {
  std::string value(trim(text));
  check(limits, value);
  return value;
}

std::uint16_t parse_port(std::string_view text) {
  return static_cast<std::uint16_t>(parse_integer(text, 1, 65'535));
}

template <class Integer>
void parse(Count limits, std::string_view text, Integer& field) {
  field = static_cast<Integer>(parse_integer(text, limits.min, limits.max));
}

void parse(Time limits, std::string_view text, Duration& field) {
  check(limits, field = parse_duration(text));
}

void parse(Text limits, std::string_view text, std::string& field) {
  field = trimmed(limits, text);
}

void parse(Text limits, std::string_view text, std::filesystem::path& field) {
  std::string path = trimmed(limits, text);
  // No shell expands the tilde in --checkpoint-dir=~/saved, or in a file of variables.
  const char* home = std::getenv("HOME");
  if (home != nullptr && (path == "~" || path.starts_with("~/"))) path.replace(0, 1, home);
  field = path;
}

void parse(Keyword /*kind*/, std::string_view text, Strategies& field) {
  field = Strategies::parse(text);
}

void parse(Keyword /*kind*/, std::string_view text, Transport& field) {
  const std::string word = to_lower(trim(text));
  require(word == "ucx" || word == "auto" || word == "automatic", "{} is not auto or ucx",
          quote(text));
  field = word == "ucx" ? Transport::ucx : Transport::automatic;
}

void parse(Keyword /*kind*/, std::string_view text, bool& field) {
  const std::string word = to_lower(trim(text));
  field = word == "on" || word == "1" || word == "true" || word == "yes";
  require(field || word == "off" || word == "0" || word == "false" || word == "no",
          "{} is neither on nor off", quote(text));
}

void parse(HostPort /*kind*/, std::string_view text, std::string& field) {
  field = to_string(parse_address(text));
}

void parse(Rendezvous /*kind*/, std::string_view text, std::string& field) {
  parse_etcd_url(field = trimmed(long_text, text));
}

void parse(KeyFile limits, std::string_view text, std::string& field) {
  const std::string path = trimmed(long_text, text);
  std::ifstream file(path);
  std::string contents(long_text.max_bytes, '\0');
  file.read(contents.data(), std::ssize(contents));
  require(file.is_open() && !file.bad(), "cannot read {}", quote(path));
  contents.resize(file.gcount());
  require(!contents.starts_with("\xff\xfe") && !contents.starts_with("\xfe\xff"),
          "{} begins with the byte-order mark of UTF-16; save it as ASCII or UTF-8", quote(path));
  field = trimmed(limits, contents);
  require(!field.empty(), "{} is empty", quote(path));
}

// Other software sets MASTER_ADDR and MASTER_PORT too, so they count only beside WORLD_SIZE. In
// that case read_options() has given the field its default, and otherwise the field is empty.

void parse(MasterHost /*kind*/, std::string_view text, std::string& field) {
  if (!field.empty()) field = to_string(Address{parse_host(text), parse_address(field).port});
}

void parse(MasterPort /*kind*/, std::string_view text, std::string& field) {
  if (!field.empty()) field = to_string(Address{parse_address(field).host, parse_port(text)});
}

void check_limits(const Options& options) {
  for_each_row([&](const auto& row) {
    try {
      if (row.name != nullptr) check(row.kind, options.*row.field);
    } catch (const UsageError& error) {
      throw UsageError(fmt::format("Options::{}: {}", row.name, error.what()));
    }
  });
}

std::vector<OptionSpec> make_specs() {
  std::vector<OptionSpec> specs;
  for_each_row([&](const auto& row) {
    const auto set = [&row](Options& options, std::string_view text) {
      parse(row.kind, text, options.*row.field);
    };
    if (!row.variable.empty()) specs.push_back({row.variable, row.flag, row.help, set});
  });
  return specs;
}

}  // namespace
}  // namespace option

bool is_loopback(std::string_view host) {
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

void check_job_key(std::string_view key) {
  constexpr std::size_t least_bytes = 16;
  require(key.empty() || key.size() >= least_bytes,
          "the job's key has {} bytes, and needs {} or more; `openssl rand -hex 32` makes one",
          key.size(), least_bytes);
}

std::span<const OptionSpec> option_specs() {
  // Never destroyed, since a thread may read options while the process exits.
  static const auto* const specs = new std::vector(option::make_specs());
  return *specs;
}

void OptionSpec::set_from_variable(Options& options, std::string_view text) const try {
  if (!text.empty()) set(options, text);
} catch (const UsageError& error) {
  throw UsageError(fmt::format("{}: {}", variable, error.what()));
}

void validate(const Options& options) {
  option::check_limits(options);
  check_job_key(options.job_key);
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
    // A spare, or a member that joins a running job, need not know the world's size.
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
  for (const std::string_view typed : split(words, ',')) {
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
  require(!text.empty() && text.size() <= option::short_text.max_bytes &&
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
  return {parse_host(host), option::parse_port(text.substr(colon + 1))};
}

EtcdUrl parse_etcd_url(std::string_view text) {
  constexpr std::string_view scheme = "etcd://";
  constexpr std::size_t most_endpoints = 16;
  const std::size_t slash = text.find('/', scheme.size());
  require(text.starts_with(scheme) && slash < text.size() - 1,
          "{} is not etcd://HOST:PORT[,HOST:PORT...]/JOB", quote(text));
  EtcdUrl url{.job = option::trimmed(option::short_text, text.substr(slash + 1))};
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
