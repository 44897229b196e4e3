#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "tools/chaos/driver.hpp"
#include "tools/run_command.hpp"

namespace regroup::tools {

struct ChaosArguments {
  RunArguments job{.max_restarts = RunArguments::most_restarts};
  chaos::Settings settings;
  int hosts = 1;
  bool has_kinds = false;  ///< The user has named them.
  std::optional<std::uint64_t> seed;
  std::filesystem::path result;
  std::filesystem::path expected;
  bool json = false;
  std::vector<std::string> typed;  ///< The whole command line.
};

int run(ChaosArguments arguments);

}  // namespace regroup::tools
