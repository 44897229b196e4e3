#pragma once

#include <chrono>
#include <optional>

#include "src/base/options.hpp"
#include "tools/job_selection.hpp"

// The commands that show a running job.

namespace regroup::tools {

struct StatusArguments {
  JobSelection job;
  bool json = false;
  bool watch = false;
  Duration interval = std::chrono::seconds(1);
};

struct MetricsArguments {
  JobSelection job;
  std::optional<Address> listen;  ///< Without it, the metrics are printed once.
};

int run(const StatusArguments& arguments);
int run(const MetricsArguments& arguments);

}  // namespace regroup::tools
