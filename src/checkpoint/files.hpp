#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "src/base/posix.hpp"

// File operations that keep their meaning through a crash, and beside other processes. They throw
// std::system_error unless they say otherwise.

namespace regroup::checkpoint {

/// A file that is written under a temporary name, and removed unless it is committed. It has the
/// mode of the file that it is to replace.
class PendingFile {
 public:
  explicit PendingFile(std::filesystem::path path);
  PendingFile(const PendingFile&) = delete;
  PendingFile& operator=(const PendingFile&) = delete;
  ~PendingFile();

  void append(const void* data, std::size_t bytes);
  void append(std::string_view text) { append(text.data(), text.size()); }

  /// Ends the writing and makes the contents durable. A full disk shows here at the latest.
  void close();

  /// Closes the file if need be, and durably gives it its name, in place of any file that has it.
  void commit();

  /// Only gives it its name.
  void rename();

 private:
  std::filesystem::path path_;
  std::filesystem::path temporary_;  // Empty once committed.
  Fd fd_;
};

/// A checkpoint's file, open for reading. Throws Damaged, with the file's name, where the file is
/// at fault: it is missing, is no regular file, is too short, or lies on a bad sector.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  const std::filesystem::path& path() const noexcept { return path_; }
  std::uint64_t size() const noexcept { return size_; }
  void read(std::uint64_t position, std::span<std::byte> into) const;
  std::string read_start(std::size_t bytes) const;

  /// Throws Damaged: the file's name, then `problem`.
  [[noreturn]] void reject(std::string_view problem) const;

 private:
  [[noreturn]] void fail() const;

  std::filesystem::path path_;
  Fd fd_;
  std::uint64_t size_ = 0;
};

/// By all of this process's PendingFiles. It shows whether a long write makes progress.
std::uint64_t bytes_written() noexcept;

/// Makes the name of a file or folder durable, whoever created it.
void sync_name(const std::filesystem::path& path);

/// Writes a small file, which appears whole or not at all.
void replace_file(const std::filesystem::path& path, std::string_view contents);

/// Creates `folder` and any missing parents, durably.
void make_folder(const std::filesystem::path& folder);

/// Removes a file, unless someone else has.
void remove_file(const std::filesystem::path& path);

/// Removes `folder` if it is empty, and otherwise does nothing.
void remove_empty_folder(const std::filesystem::path& folder) noexcept;

/// The names in `folder`, sorted. None if it is missing.
std::vector<std::string> list_folder(const std::filesystem::path& folder);

}  // namespace regroup::checkpoint
