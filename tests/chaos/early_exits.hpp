#pragma once

#include <string>

#include "regroup/job.hpp"

namespace regroup::chaos {

/// Runs the program of that name, in which one rank leaves the others at an awkward moment.
void run_early_exit(Job& job, const std::string& name);

}  // namespace regroup::chaos
