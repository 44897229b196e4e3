#pragma once

#include <filesystem>
#include <optional>

#include "src/base/options.hpp"
#include "tools/launcher/process.hpp"

namespace regroup::tools {

struct CoordinatorArguments {
  Address listen{"127.0.0.1", 29501};
  std::filesystem::path run_dir;
  std::optional<Address> metrics;
  Variables variables;
};

/// `regroup coordinator`: serves one job. Returns 0 if that finished, 75 if it stopped with a
/// folder to save in, and else 1.
int run(const CoordinatorArguments& arguments);

}  // namespace regroup::tools
