#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "tools/chaos/schedule.hpp"

namespace regroup::tools::chaos {

/// What must not happen to a job.
struct Finding {
  /// "hang", "death", "exit", "divergence", "no fault" or "interrupted".
  std::string kind;
  std::string text;
  int pid = 0;  ///< Of a worker that has died.
};

struct Count {
  std::int64_t fired = 0;
  std::int64_t in_recovery = 0;  ///< Of those that fired.
  std::int64_t missed = 0;       ///< No member came to their point in time.
  std::int64_t withheld = 0;     ///< The job might not have survived them.
};

/// What was done to a job, in all its launches, and what came of it.
struct Summary {
  std::uint64_t seed = 0;
  std::map<Kind, Count> kinds;
  std::map<Moment, std::int64_t> moments;  ///< Of the faults that fired.
  std::uint64_t drawn = 0;                 ///< Bursts.
  std::int64_t in_bursts = 0;              ///< Faults that did not fire alone.
  std::int64_t overwhelming = 0;           ///< Bursts that could take the last copy of some state.
  int launches = 0;
  std::int64_t step = 0;
  Duration duration{};
  std::map<std::string, std::int64_t> causes;      ///< As the coordinator has seen them.
  std::map<std::string, std::int64_t> strategies;  ///< That it has chosen.
  std::filesystem::path checkpoint_dir;            ///< As the job has it.
  bool compared = false;
  std::vector<Finding> findings;
  std::string replay;
  std::filesystem::path run_dir;  ///< Empty if it is not kept.

  Count total() const;

  /// Adds what the coordinators have recorded of the launches from `first_launch` on.
  void read_journals(const std::filesystem::path& folder, std::int64_t first_launch);

  void print() const;
  void print_json() const;
};

}  // namespace regroup::tools::chaos
