#pragma once

#include "tools/chaos/driver.hpp"
#include "tools/run_command.hpp"

namespace regroup::tools::chaos {

/// Runs the job with one launcher on each of that many emulated hosts. Injects faults into their
/// links and into the hosts themselves, one fault at a time. Returns the job's exit status.
int run_on_hosts(int hosts, const RunArguments& job, const Settings& settings, Summary& summary);

}  // namespace regroup::tools::chaos
