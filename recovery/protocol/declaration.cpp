#include "protocol/declaration.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/options.hpp"
#include "base/units.hpp"
#include "mesh/group_rule.hpp"

namespace regroup::protocol {
namespace {

using Description = std::map<std::string, std::string>;

Description describe(const Policy& policy) {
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

Description describe(const Declaration& declaration) {
  constexpr const char* kinds[] = {"replicated", "rewound", "per rank", "sharded"};
  Description description = declaration.settings;
  for (const StateDeclaration& state : declaration.states) {
    description[fmt::format("state '{}'", state.name)] = fmt::format(
        "{} x {}, {} over {}{}", state.resizable ? "any number" : std::to_string(state.count),
        to_string(state.type), state.inherited ? "inherited" : kinds[static_cast<int>(state.kind)],
        state.group, state.granule == 1 ? "" : fmt::format(" in units of {}", state.granule));
  }
  return description;
}

std::optional<std::string> difference(const Description& own, const Description& job) {
  for (const auto& [name, value] : job) {
    const auto found = own.find(name);
    if (found == own.end()) return fmt::format("{} is missing, but {} in the job", name, value);
    if (found->second != value) {
      return fmt::format("{} is {}, but {} in the job", name, found->second, value);
    }
  }
  for (const auto& [name, value] : own) {
    if (!job.contains(name)) return fmt::format("{} is {}, but missing in the job", name, value);
  }
  return std::nullopt;
}

}  // namespace

std::string array_key(const StateDeclaration& state, const MeshShape& shape, const Place& place,
                      int seat) {
  const GroupRule rule = GroupRule::parse(state.group);
  std::string key = state.name;
  char separator = '@';
  const auto add = [&](const char* axis, int value) {
    key += fmt::format("{}{}{}", std::exchange(separator, '.'), axis, value);
  };
  if (rule.spans(Axis::dp)) {
    if (shape.tp > 1 && !rule.spans(Axis::tp)) add("tp", place.tp);
  } else {
    if (shape.tp > 1 && !rule.spans(Axis::expert_tp)) add("tp", place.expert_tp);
    if (shape.ep > 1 && !rule.spans(Axis::ep)) add("ep", place.ep);
  }
  if (shape.pp > 1 && !rule.spans(Axis::pp)) add("pp", place.pp);
  if (seat != no_seat) add("seat", seat);
  return key;
}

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
  return difference(describe(own), describe(job));
}

std::optional<std::string> difference(const MeshShape& own, const MeshShape& job) {
  if (own == job) return std::nullopt;
  return fmt::format("the mesh is {}, but {} in the job", to_string(own), to_string(job));
}

std::optional<std::string> difference(const Declaration& own, const Declaration& job) {
  if (own.shape && job.shape && own.shape != job.shape) return difference(*own.shape, *job.shape);
  if (!own.complete || !job.complete || own.place != job.place) return std::nullopt;
  if (own.states == job.states && own.settings == job.settings) return std::nullopt;
  return difference(describe(own), describe(job))
      .value_or("its state is declared in another order than the job's");
}

}  // namespace regroup::protocol
