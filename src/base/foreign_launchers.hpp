#pragma once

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

  std::map<std::string_view, std::string> overrides;
};

/// Derives RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT from the variables of torchrun, Open MPI
/// or Slurm. Returns only those that need overriding. Throws UsageError, naming the variable at
/// fault.
std::map<std::string_view, std::string> translate_launcher_variables(
    const EnvironmentView& variables);

}  // namespace regroup
