// The commands of `regroup`. Each is a struct of arguments, which main.cpp fills in, and an
// overload of run(), which returns the exit status. run_command.hpp has `regroup run` itself.

#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "recovery/protocol/messages.hpp"
#include "regroup/mesh.hpp"
#include "tools/chaos/driver.hpp"
#include "tools/job_selection.hpp"
#include "tools/run_command.hpp"

namespace regroup::tools {

struct ChaosArguments {
  RunArguments job{.max_restarts = RunArguments::most_restarts};
  chaos::Settings settings;
  int hosts = 1;
  bool has_kinds = false;  ///< The user has given --kinds.
  std::optional<std::uint64_t> seed;
  std::filesystem::path result;
  std::filesystem::path expected;
  bool json = false;
  std::vector<std::string> typed;  ///< The whole command line, for the replay command.
};

/// `regroup chaos`: runs a job under random faults. Returns 1 if it finds anything wrong.
int run(ChaosArguments arguments);

struct CoordinatorArguments {
  Address listen{"127.0.0.1", 29501};
  std::filesystem::path run_dir;
  std::optional<Address> metrics;
  Variables variables;
};

/// `regroup coordinator`: serves one job. Returns 0 if the job finished, 75 if it was stopped after
/// at least one step, and 1 otherwise.
int run(const CoordinatorArguments& arguments);

struct CtlArguments {
  JobSelection job;
  protocol::Command command;
};

/// `regroup ctl`: sends one command to a running job.
int run(const CtlArguments& arguments);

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

/// Names the run that `explain`, `report`, `trace` or `flight` reads.
struct RunSelection {
  std::filesystem::path run_dir;  ///< Empty for the latest job that was given none.
  bool all = false;               ///< Include launches that the last one has not resumed from.
};

struct ExplainArguments {
  RunSelection selection;
  bool json = false;
};

struct ReportArguments {
  RunSelection selection;
  std::filesystem::path output;
};

struct TraceArguments {
  RunSelection selection;
  std::filesystem::path output;
};

struct FlightArguments {
  RunSelection selection;
  std::optional<std::uint32_t> member;
  std::optional<int> rank;
  std::size_t last = 20;
  bool json = false;
};

int run(const ExplainArguments& arguments);
int run(const ReportArguments& arguments);
int run(const TraceArguments& arguments);
int run(const FlightArguments& arguments);

struct MeshArguments {
  int world = 1;
  MeshShape shape;
  bool json = false;
};

/// `regroup mesh`: prints each rank's coordinates and every group.
int run(const MeshArguments& arguments);

struct CheckpointSelection {
  std::string folder;  ///< A job's checkpoint folder, or that of one checkpoint.
  std::optional<std::int64_t> step;
};

struct CheckpointListArguments {
  CheckpointSelection selection;
  bool json = false;
};

struct CheckpointVerifyArguments {
  CheckpointSelection selection;
};

struct CheckpointExportArguments {
  CheckpointSelection selection;
  std::string output;
  std::string only;  ///< Empty for all objects.
  bool is_dcp = false;
};

/// `regroup checkpoint list`: reads manifests and headers, but no values.
int run(const CheckpointListArguments& arguments);

/// `regroup checkpoint verify`: returns 0 if there are checkpoints, and each is whole.
int run(const CheckpointVerifyArguments& arguments);

/// `regroup checkpoint export`: passes over damaged checkpoints, as a job that resumes does.
int run(const CheckpointExportArguments& arguments);

}  // namespace regroup::tools
