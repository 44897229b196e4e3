#include "tools/launcher/foreign_program.hpp"

#include <algorithm>

#include "src/base/log.hpp"
#include "src/base/units.hpp"

namespace regroup::tools {

std::optional<std::string> ForeignProgramWatch::poll(std::span<const History> ranks) {
  int most_deaths = 0;
  for (const History& rank : ranks) most_deaths = std::max(most_deaths, rank.deaths);
  const auto is_behind = [&](const History& rank) { return rank.deaths < most_deaths; };
  if (std::ranges::none_of(ranks, is_behind)) {
    out_of_step_since_.reset();
    return std::nullopt;
  }
  if (!out_of_step_since_) out_of_step_since_ = Clock::now();
  const auto has_left = [&](const History& rank) { return is_behind(rank) && rank.has_finished; };
  if (std::ranges::any_of(ranks, has_left))
    return "a worker has died, and another has finished without joining Regroup";
  if (Clock::now() < *out_of_step_since_ + join_timeout_) return std::nullopt;
  return fmt::format("a worker has died, and none has joined Regroup within {}",
                     format_duration(join_timeout_));
}

}  // namespace regroup::tools
