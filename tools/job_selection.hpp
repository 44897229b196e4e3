#pragma once

#include <filesystem>

#include "regroup/options.hpp"
#include "src/trace/status.hpp"
#include "tools/launcher/process.hpp"

namespace regroup::tools {

/// How a command names a running job.
struct JobSelection {
  std::filesystem::path run_dir;
  /// Options from flags. With no run folder, the job is found as a worker would find it.
  Variables variables;
};

/// Changes and reads the environment, so call it from the main thread. The result names a run
/// folder, or else a coordinator, or nothing if the user has named no job.
Options read_selection(const JobSelection& selection);

bool names_a_job(const Options& options);

/// Options that reach the job's current coordinator. Throws UsageError if no job runs in the
/// folder.
Options locate(const Options& named);

/// Throws std::runtime_error if the coordinator gives no status.
trace::Status query_status(const Options& located);

}  // namespace regroup::tools
