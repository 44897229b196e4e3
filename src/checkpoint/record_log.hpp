#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace regroup::checkpoint {

/// A value that processes on many hosts change by compare-and-swap, through a shared folder.
///
/// Its versions are files with consecutive numbers. Each is written whole and then linked to the
/// next number, which only one writer can do, on NFS too. Calls block on the file system, and throw
/// std::system_error. Any thread.
class RecordLog {
 public:
  /// What lies beyond this in a record is not read.
  static constexpr std::size_t max_bytes = std::size_t{1} << 20;

  struct Record {
    std::uint64_t number = 0;  ///< 0 before the first.
    std::string text;
  };

  /// Where a checkpoint folder keeps what is not a checkpoint.
  static std::filesystem::path folder_in(const std::filesystem::path& root) {
    return root / ".regroup";
  }

  RecordLog(const std::filesystem::path& root, std::string_view name);

  Record latest() const;

  /// False if another record has followed `last` first.
  bool append(std::uint64_t last, std::string_view text) const;

 private:
  std::filesystem::path path_of(std::uint64_t number) const;
  std::vector<std::uint64_t> numbers() const;

  std::filesystem::path folder_;
  std::string prefix_;
};

}  // namespace regroup::checkpoint
