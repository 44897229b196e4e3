#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "src/checkpoint/storage.hpp"

// Sequences of Storage's operations that stay correct through a crash, and beside other processes.
// They throw std::system_error unless they say otherwise.

namespace regroup::checkpoint {

/// A file that is written under a temporary name, and is removed unless it gets its real name.
/// Where there is no rename, it has its real name from the start. A reader may then find it torn,
/// and the checksums of the manifest, which is written last, show that. For one thread.
class PendingFile {
 public:
  PendingFile(Storage& storage, std::filesystem::path path);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  void append(std::string_view bytes);
  void append(const void* data, std::size_t bytes) {
    append({static_cast<const char*>(data), bytes});
  }

  /// Ends the writing and makes the contents durable. A full disk is reported here at the latest.
  void close();

  /// Closes the file if it is open, and durably gives it its name, replacing any file of that name.
  void commit();

  /// Gives the file its name, but makes neither the name nor the contents durable.
  void rename();

 private:
  Storage& storage_;
  std::filesystem::path path_;
  std::filesystem::path temporary_;   // Empty once renamed.
  std::unique_ptr<OutputFile> file_;  // Null once closed.
};

/// The total that this process has appended to PendingFiles. Watching it shows whether a long write
/// is making progress. Any thread.
std::uint64_t bytes_written() noexcept;

/// Durably writes a small file, which appears whole or not at all.
void replace_file(Storage& storage, const std::filesystem::path& path, std::string_view contents);

/// Durably copies a file, and creates its folder. Throws Damaged if the source cannot be read.
void copy_file(Storage& from, const std::filesystem::path& source, Storage& to,
               const std::filesystem::path& destination);

/// Durably creates `folder` and any missing parents.
void make_folder(Storage& storage, const std::filesystem::path& folder);

/// Removes a file that is no longer needed, and ignores a failure.
void discard_file(Storage& storage, const std::filesystem::path& path) noexcept;

/// Storage::list() on the real file system.
inline std::vector<std::string> list_folder(const std::filesystem::path& folder) {
  return Storage::posix().list(folder);
}

}  // namespace regroup::checkpoint
