#pragma once

#include <filesystem>

#include "regroup/options.hpp"
#include "src/trace/status.hpp"
#include "tools/launcher/process.hpp"

namespace regroup::tools {

/// How a command names a running job.
struct JobSelection {
  std::filesystem::path run_dir;
  Variables variables;  ///< With no run folder, the job is found as a worker would find it.
};

/// Reads the flags and the environment, so it is for the main thread. The options name a run folder
/// or else a coordinator, unless the job was not named at all.
Options read_selection(const JobSelection& selection);

bool names_a_job(const Options& options);

/// Where the coordinator is at this moment. Throws UsageError if no job runs in the folder.
Options locate(const Options& named);

/// Throws std::runtime_error if the coordinator does not give one.
trace::Status query_status(const Options& located);

}  // namespace regroup::tools
