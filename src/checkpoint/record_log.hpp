#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace regroup::checkpoint {

/// A value that processes on many hosts change by compare-and-swap, through a shared folder.
///
/// The value's versions are records: files with consecutive numbers. A writer writes a whole
/// temporary file and then hard-links it to the next number. Only one writer's link can succeed, on
/// NFS too.
///
/// The log uses the real file system, and not a Storage. Its safety rests on exclusive hard links
/// and on comparing inodes, which no checkpoint needs and no other Storage has. Nor could another
/// Storage serve, since a record must also be seen by processes outside the job.
///
/// Calls block on the file system, and throw std::system_error. Any thread.
class RecordLog {
 public:
  /// latest() stops reading a record after this many bytes.
  static constexpr std::size_t max_bytes = std::size_t{1} << 20;

  struct Record {
    std::uint64_t number = 0;  ///< 0 if the log is empty.
    std::string text;
  };

  /// The subfolder of a checkpoint folder that holds everything other than checkpoints.
  static std::filesystem::path folder_in(const std::filesystem::path& root) {
    return root / ".regroup";
  }

  RecordLog(const std::filesystem::path& root, std::string_view name);

  Record latest() const;

  /// Appends the record after the one numbered `last`. False if another writer has done so first.
  bool append(std::uint64_t last, std::string_view text) const;

 private:
  std::filesystem::path path_of(std::uint64_t number) const;
  std::vector<std::uint64_t> numbers() const;

  std::filesystem::path folder_;
  std::string prefix_;
};

}  // namespace regroup::checkpoint
