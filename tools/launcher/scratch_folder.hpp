#pragma once

#include <filesystem>

#include "src/base/posix.hpp"

namespace regroup::tools {

/// The run folder of a job that was given none, so that its record is there when it turns out to be
/// wanted. They lie in $TMPDIR/regroup-UID, which only that user can enter. Making one removes
/// those of ended jobs, but for the newest few.
class ScratchFolder {
 public:
  static constexpr std::size_t most_kept = 8;

  /// Throws std::runtime_error.
  ScratchFolder();

  const std::filesystem::path& path() const noexcept { return path_; }

  /// Throws UsageError if there is none.
  static std::filesystem::path latest();

 private:
  std::filesystem::path path_;
  Fd lock_;
};

}  // namespace regroup::tools
