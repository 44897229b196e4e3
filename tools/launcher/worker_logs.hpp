#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "tools/launcher/output_relay.hpp"

namespace regroup::tools {

/// The value of torchrun's --redirects or --tee: which streams of which local ranks are meant.
struct StreamChoice {
  /// Reads "3" or "0:1,1:2". Bit 1 is standard output, and bit 2 standard error. Throws UsageError.
  static StreamChoice parse(std::string_view text);

  /// `stream` is STDOUT_FILENO or STDERR_FILENO.
  bool has(int local_rank, int stream) const;
  bool empty() const noexcept { return of_all == 0 && by_rank.empty(); }

  int of_all = 0;
  std::map<int, int> by_rank;
};

/// Says where each worker's output goes. Files are laid out as torchrun's are:
/// LOG_DIR/ID_RANDOM/attempt_N/LOCAL_RANK/stdout.log, where N counts that local rank's restarts.
class WorkerLogs {
 public:
  struct Settings {
    std::filesystem::path folder;  ///< By default, a temporary one.
    StreamChoice redirects;
    StreamChoice tee;
    std::set<int> console_ranks;  ///< Empty for all.
  };

  /// Makes the run's folder, if the settings need one. Throws UsageError.
  WorkerLogs(Settings settings, std::string run_id);

  /// Makes the folder of one worker. Empty if there is no log folder.
  std::filesystem::path folder_of(int local_rank, int attempt) const;

  /// Throws std::system_error if a file cannot be opened.
  OutputRelay::Route route(int local_rank, int attempt, int stream) const;

 private:
  Settings settings_;
  std::filesystem::path run_folder_;
};

}  // namespace regroup::tools
