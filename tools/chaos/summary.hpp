#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "tools/chaos/schedule.hpp"

namespace regroup::tools::chaos {

/// A reason why a chaos run fails: the job has broken a guarantee, or the run has proved nothing.
struct Finding {
  /// "hang", "death", "exit", "loss", "redo", "divergence", "no fault" or "interrupted".
  std::string kind;
  std::string text;
  int pid = 0;  ///< The worker's process id, for a death.
};

/// What became of the faults of one kind.
struct Count {
  std::int64_t fired = 0;
  std::int64_t in_recovery = 0;  ///< Those that fired during a recovery.
  std::int64_t missed = 0;       ///< No member reached their point in time.
  std::int64_t withheld = 0;     ///< The job might not have survived them.
};

/// The faults that were injected into a job over all of its launches, and the results.
struct Summary {
  std::uint64_t seed = 0;
  std::map<Kind, Count> kinds;
  std::map<Moment, std::int64_t> moments;  ///< How many faults fired at each moment.
  std::uint64_t drawn = 0;                 ///< The number of bursts drawn so far.
  std::int64_t in_bursts = 0;              ///< Faults that did not fire alone.
  std::int64_t in_first_launch = 0;        ///< Faults before the job was first started again.
  std::int64_t overwhelming = 0;           ///< Bursts that could take the last copy of some state.
  int launches = 0;
  int failed_starts = 0;   ///< Launches that a fault has ended before their first step or section.
  int starved_starts = 0;  ///< Launches whose restarts ran out before they could commit a step.
  int fall_backs = 0;  ///< Launches that lost a last copy and exited 1, with a checkpoint on disk.
  std::int64_t step = 0;
  bool lags_on_disk = false;  ///< The last stop has rightly saved a step before `step`.
  Duration duration{};
  std::map<std::string, std::int64_t> causes;      ///< The coordinator's count of faults by cause.
  std::map<std::string, std::int64_t> strategies;  ///< Its count of decisions by strategy.
  std::filesystem::path checkpoint_dir;            ///< From the job's own options.
  bool compared = false;
  std::vector<Finding> findings;
  /// The shell command that injects the same faults again.
  std::string replay;
  std::filesystem::path run_dir;  ///< Empty once the folder has been removed.

  Count total() const;

  /// Adds what the coordinators have recorded of the launches from `first_launch` on.
  void read_journals(const std::filesystem::path& folder, std::int64_t first_launch);

  void print() const;
  void print_json() const;
};

}  // namespace regroup::tools::chaos
