#pragma once

#include <map>
#include <string>
#include <string_view>

namespace regroup {

/// Empty if the variable is unset or blank. Scripts write NAME= to mean "unset".
std::string_view read_variable(std::string_view name);

/// The environment, as if some more variables were set in it.
struct Surroundings {
  std::string_view read(std::string_view name) const;
  bool has(std::string_view name) const { return !read(name).empty(); }

  std::map<std::string_view, std::string> overrides;
};

/// What torchrun's, Open MPI's or Slurm's variables mean for RANK, WORLD_SIZE, MASTER_ADDR and
/// MASTER_PORT, where that differs from what those say. Throws UsageError, naming the variable.
std::map<std::string_view, std::string> translate_launcher_variables(const Surroundings& variables);

}  // namespace regroup
