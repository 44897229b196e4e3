#pragma once

#include <filesystem>

#include "src/base/posix.hpp"

namespace regroup::tools {

/// The run folder of a job that was given none, so that `regroup explain` works for every job. Such
/// folders are in $TMPDIR/regroup-UID, which only that user can enter. Creating one removes the
/// folders of ended jobs, except for the newest few. One thread.
class ScratchFolder {
 public:
  static constexpr std::size_t most_kept = 8;

  /// Throws std::runtime_error.
  ScratchFolder();

  const std::filesystem::path& path() const noexcept { return path_; }

  /// The newest scratch folder. Throws UsageError if there is none.
  static std::filesystem::path latest();

 private:
  std::filesystem::path path_;
  Fd lock_;
};

}  // namespace regroup::tools
