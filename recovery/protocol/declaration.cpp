#include "recovery/protocol/declaration.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "src/base/options.hpp"
#include "src/base/units.hpp"
#include "src/mesh/group_rule.hpp"

namespace regroup::protocol {
namespace {

using Description = std::map<std::string, std::string>;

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

std::string array_key(const StateDeclaration& state, const MeshShape& shape,
                      const ModelCoords& model_coords, int stable_id) {
  const GroupRule rule = GroupRule::parse(state.group);
  std::string key = state.name;
  char separator = '@';
  const auto add = [&](const char* axis, int value) {
    key += fmt::format("{}{}{}", std::exchange(separator, '.'), axis, value);
  };
  if (rule.spans(Axis::dp)) {
    if (shape.tp > 1 && !rule.spans(Axis::tp)) add("tp", model_coords.tp);
  } else {
    if (shape.tp > 1 && !rule.spans(Axis::expert_tp)) add("tp", model_coords.expert_tp);
    if (shape.ep > 1 && !rule.spans(Axis::ep)) add("ep", model_coords.ep);
  }
  if (shape.pp > 1 && !rule.spans(Axis::pp)) add("pp", model_coords.pp);
  if (stable_id != no_stable_id) add("seat", stable_id);
  return key;
}

std::optional<std::string> difference(const MeshShape& own, const MeshShape& job) {
  if (own == job) return std::nullopt;
  return fmt::format("the mesh is {}, but {} in the job", to_string(own), to_string(job));
}

std::optional<std::string> difference(const Declaration& own, const Declaration& job) {
  if (own.shape && job.shape && own.shape != job.shape) return difference(*own.shape, *job.shape);
  if (!own.complete || !job.complete || own.model_coords != job.model_coords) return std::nullopt;
  if (own.states == job.states && own.settings == job.settings) return std::nullopt;
  return difference(describe(own), describe(job))
      .value_or("its state is declared in another order than the job's");
}

}  // namespace regroup::protocol
