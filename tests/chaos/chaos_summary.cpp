#include "tests/chaos/chaos_summary.hpp"

#include <nlohmann/json.hpp>

namespace regroup::chaos {

ChaosSummary::ChaosSummary(const Process& command) {
  // The summary is the last line, after all of the job's output.
  const std::string output = command.output();
  const auto json = nlohmann::json::parse(output.substr(output.rfind('\n', output.size() - 2) + 1));
  for (const auto& field : json.items()) keys.insert(field.key());
  for (const auto& counts : json.at("kinds")) {
    for (const auto& field : counts.items()) keys.insert(field.key());
  }
  json.at("fired").get_to(fired);
  json.at("launches").get_to(launches);
  json.at("strategies").get_to(strategies);
}

}  // namespace regroup::chaos
