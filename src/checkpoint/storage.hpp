#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

namespace regroup::checkpoint {

/// A checkpoint is torn, altered, incomplete or of a later format. what() names the file or range.
class Damaged : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A file that is open for reading. Any thread.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path) : path_(std::move(path)) {}
  virtual ~InputFile() = default;

  const std::filesystem::path& path() const noexcept { return path_; }
  virtual std::uint64_t size() const noexcept = 0;

  /// Fills all of `into`. Throws Damaged if the file is too short or lies on a bad sector.
  virtual void read(std::uint64_t position, std::span<std::byte> into) const = 0;
  std::string read_start(std::size_t bytes) const;

  /// Throws Damaged, with the file's name and then `problem` as the message.
  [[noreturn]] void reject(std::string_view problem) const;

 private:
  std::filesystem::path path_;
};

/// A new file that is open for writing. For one thread.
class OutputFile {
 public:
  virtual ~OutputFile() = default;

  virtual void append(std::string_view bytes) = 0;

  /// Makes the contents durable, but not the name. A full disk is reported here at the latest.
  virtual void sync_and_close() = 0;
};

/// The file system under a checkpoint folder. Stores, readers and the checkpointer make every file
/// call through it, so that a test can substitute a file system that loses power. Only a RecordLog,
/// which holds no checkpoint, goes to the real file system directly.
///
/// A power cut may undo any change to a folder's entries that sync_name() has not followed. Other
/// processes may use the same files at the same time. Functions throw std::system_error unless they
/// say otherwise. Any thread.
class Storage {
 public:
  using Path = std::filesystem::path;

  struct Status {
    bool is_folder = false;
    bool is_link = false;  ///< The other fields then describe the link's target.
    std::uint64_t bytes = 0;
    std::chrono::system_clock::time_point written = {};
  };

  /// The real file system. The object is never destroyed.
  static Storage& posix();

  virtual ~Storage() = default;

  /// Throws Damaged if the file is missing or is not a regular file.
  virtual std::unique_ptr<InputFile> open(const Path& path) = 0;

  /// Creates `path`, which must not exist, for a file that will be renamed to `destination`. The
  /// new file gets the permissions of the file that is there now, and errors name `destination`.
  virtual std::unique_ptr<OutputFile> create(const Path& path, const Path& destination) = 0;

  /// Replaces any file at `to`, atomically.
  virtual void rename(const Path& from, const Path& to) = 0;

  /// False on a file system that has no rename, such as the mount of an object store.
  virtual bool can_rename_in(const Path& /*folder*/) { return true; }

  /// A file that is already gone is not an error.
  virtual void remove_file(const Path& path) = 0;

  /// The parent must exist. A folder that already exists is not an error.
  virtual void create_folder(const Path& folder) = 0;

  /// Does nothing unless `folder` is an empty folder.
  virtual void remove_empty_folder(const Path& folder) noexcept = 0;

  /// Creates `folder` with its parents, and returns the reason if it cannot be read and written.
  virtual std::error_code prepare_root(const Path& folder) = 0;

  /// Makes all entries of the folder that holds `path` durable, whoever created them.
  virtual void sync_name(const Path& path) = 0;

  /// The names in `folder`, sorted. A missing folder has none.
  virtual std::vector<std::string> list(const Path& folder) = 0;

  /// status() is empty after any failure. exists() throws unless the answer is certain.
  virtual std::optional<Status> status(const Path& path) noexcept = 0;
  virtual bool exists(const Path& path) = 0;
};

}  // namespace regroup::checkpoint
