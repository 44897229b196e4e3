#pragma once

#include <map>
#include <set>
#include <string>

#include "tests/chaos/process.hpp"

namespace regroup::chaos {

/// What `regroup chaos --json` has reported.
struct ChaosSummary {
  /// Reads the summary from the output of a command that has ended. Throws if there is none.
  explicit ChaosSummary(const Process& command);

  std::set<std::string> keys;  ///< All keys of the summary, and those of its counts by kind.
  int fired = 0;
  int launches = 0;
  std::map<std::string, int> strategies;  ///< The number of decisions with each strategy.
};

}  // namespace regroup::chaos
