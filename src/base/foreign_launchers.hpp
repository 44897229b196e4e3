#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace regroup {

/// The variable's value, trimmed. Empty if it is unset or blank, since scripts write NAME= to
/// unset.
std::string_view read_variable(std::string_view name);

/// The process's environment, with some variables overridden.
struct EnvironmentView {
  std::string_view read(std::string_view name) const;
  bool has(std::string_view name) const { return !read(name).empty(); }
  /// Throws UsageError, naming the variable, unless it is a whole number from `min` to `max`.
  std::int64_t read_integer(std::string_view name, std::int64_t min, std::int64_t max) const;

  std::map<std::string_view, std::string> overrides;
};

/// A port that all nodes can derive from `port`, where that is taken: for the coordinator, if
/// PyTorch's store has MASTER_PORT. People give their jobs adjacent or round ports, so the distance
/// is neither small nor round.
constexpr std::uint16_t companion_port(std::uint16_t port) noexcept {
  constexpr int distance = 1013;
  return static_cast<std::uint16_t>(port - distance > 1023 ? port - distance : port + distance);
}

/// The first variable which says that the job has several nodes or processes, as "NAME is 2".
/// Empty if there is none.
std::string several_nodes_hint(const EnvironmentView& variables);

/// What torchrun, Open MPI or Slurm calls this process's job, as in "Slurm's job '7.0'". It is the
/// same for all of the job's ranks. Empty under `regroup run`, or if no launcher names the job.
std::string foreign_job_name(const EnvironmentView& variables, int world_size);

/// Derives RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT from the variables of torchrun, MPI
/// or Slurm. Returns only those that need overriding. Throws UsageError, naming the variable at
/// fault.
std::map<std::string_view, std::string> translate_launcher_variables(
    const EnvironmentView& variables);

}  // namespace regroup
