#include "recovery/protocol/policy.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "src/base/options.hpp"

namespace regroup::protocol {
namespace {

std::map<std::string, std::string> describe(const Policy& policy) {
  const auto exactly = [](Duration duration) {
    return fmt::format("{} s", std::chrono::duration<double>(duration).count());
  };
  return {
      {"HIGH_AVAILABILITY", to_string(policy.strategies)},
      {"the transport", policy.transport == Transport::ucx ? "ucx" : "automatic"},
      {"the world size", std::to_string(policy.world_size)},
      {"the least world size", std::to_string(policy.min_world_size)},
      {"the greatest world size", std::to_string(policy.max_world_size)},
      {"the number of replicas", std::to_string(policy.replicas)},
      {"the heartbeat timeout", exactly(policy.heartbeat_timeout)},
      {"the operation timeout", exactly(policy.op_timeout)},
      {"the join timeout", exactly(policy.join_timeout)},
      {"the grace period", exactly(policy.grace_period)},
      {"the checkpoint folder", fmt::format("'{}'", policy.checkpoint_dir)},
      {"the checkpoint interval", std::to_string(policy.checkpoint_every)},
      {"the replacing of stragglers", policy.replace_stragglers ? "on" : "off"},
  };
}

}  // namespace

Policy Policy::of(const Options& options) {
  return {
      .strategies = options.strategies,
      .transport = options.transport,
      .world_size = options.world_size,
      .min_world_size = options.min_world_size,
      .max_world_size = std::max(options.max_world_size, options.world_size),
      .replicas = options.replicas,
      .heartbeat_timeout = options.heartbeat_timeout,
      .op_timeout = options.op_timeout,
      .join_timeout = options.join_timeout,
      .grace_period = options.grace_period,
      .checkpoint_dir = options.checkpoint_dir.string(),
      .checkpoint_every = options.checkpoint_every,
      .replace_stragglers = options.replace_stragglers,
  };
}

Duration Policy::heartbeat_interval() const noexcept {
  // Silence counts from the last heartbeat, so the interval is how late a freeze can be noticed.
  // But one thread hears them all, and a large job must not bury its reports under them.
  const Duration by_size = std::chrono::microseconds(2500) * std::max(world_size, 16);
  return std::min(heartbeat_timeout / 10, by_size);
}

Duration Policy::redial_time() const noexcept {
  using std::chrono::milliseconds;
  return std::clamp<Duration>(heartbeat_timeout / 20, milliseconds(100), milliseconds(500));
}

Duration Policy::least_patience() const noexcept {
  return std::min<Duration>(std::chrono::minutes(1), join_timeout);
}

Duration Policy::lease_time() const noexcept {
  // etcd counts whole seconds, and grants no fewer than two.
  return std::max(std::chrono::ceil<std::chrono::seconds>(heartbeat_timeout),
                  std::chrono::seconds(2));
}

std::optional<std::string> difference(const Policy& own, const Policy& job) {
  if (own == job) return std::nullopt;
  const auto theirs = describe(job);
  for (const auto& [name, value] : describe(own)) {
    const std::string& other = theirs.at(name);
    if (value != other) return fmt::format("{} is {}, but {} in the job", name, value, other);
  }
  return std::nullopt;
}

}  // namespace regroup::protocol
