#pragma once

#include <optional>
#include <vector>

#include "bench/perf/measure.hpp"

namespace perf {

struct CommandLine {
  std::vector<Case> cases;  ///< Never empty.
  Method method;
  bool json = false;
};

/// Returns nothing once it has answered --help. Throws UsageError.
std::optional<CommandLine> parse_command_line(int argc, const char* const* argv, int world_size);

}  // namespace perf
