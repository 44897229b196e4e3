#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <mutex>

#include "src/base/posix.hpp"
#include "src/checkpoint/limits.hpp"
#include "src/checkpoint/names.hpp"
#include "src/checkpoint/posix_files.hpp"

namespace regroup::checkpoint {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void cannot(std::string_view verb, const fs::path& path, int error = errno) {
  throw std::system_error(error, std::generic_category(),
                          fmt::format("cannot {} {}", verb, path.native()));
}

/// A network file system reports ESTALE for a file that another host has removed.
bool is_gone(int error) { return error == ENOENT || error == ESTALE; }

class PosixInput final : public InputFile {
 public:
  PosixInput(const fs::path& file, Fd fd, int error) : InputFile(file), fd_(std::move(fd)) {
    errno = error;
    struct stat status {};
    if (!fd_ || ::fstat(fd_.get(), &status) != 0) fail();
    if (!S_ISREG(status.st_mode)) reject("is not a regular file");
    size_ = status.st_size;
  }

  std::uint64_t size() const noexcept override { return size_; }

  void read(std::uint64_t position, std::span<std::byte> into) const override {
    while (!into.empty()) {
      const ssize_t got = ::pread(fd_.get(), into.data(), into.size(), position);
      if (got < 0 && errno == EINTR) continue;
      if (got < 0) fail();
      if (got == 0) reject(fmt::format("is cut short before byte {}", position));
      position += got;
      into = into.subspan(got);
    }
  }

 private:
  /// Throws Damaged if errno puts the fault on the file, and std::system_error otherwise.
  [[noreturn]] void fail() const {
    const int error = errno;
    if (is_gone(error)) reject("is missing");
    for (const int damage : {EIO, EBADMSG, EUCLEAN, ELOOP, ENXIO}) {
      if (error == damage) reject("cannot be read: " + std::generic_category().message(error));
    }
    cannot("read", path(), error);
  }

  Fd fd_;
  std::uint64_t size_ = 0;
};

class PosixOutput final : public OutputFile {
 public:
  PosixOutput(fs::path name, Fd fd) : name_(std::move(name)), fd_(std::move(fd)) {}

  void append(std::string_view bytes) override {
    while (!bytes.empty()) {
      const ssize_t written = ::write(fd_.get(), bytes.data(), bytes.size());
      if (written < 0 && errno == EINTR) continue;
      if (written <= 0) cannot("write", name_, written == 0 ? ENOSPC : errno);
      bytes.remove_prefix(written);
    }
  }

  void sync_and_close() override {
    if (::fsync(fd_.get()) != 0 || ::close(fd_.release()) != 0) cannot("write", name_);
  }

 private:
  fs::path name_;  // For messages.
  Fd fd_;
};

class PosixStorage final : public Storage {
 public:
  std::unique_ptr<InputFile> open(const Path& path) override {
    // Without O_NONBLOCK, a FIFO in the file's place would block open() for ever.
    return posix_input(path,
                       Fd(::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)));
  }

  std::unique_ptr<OutputFile> create(const Path& path, const Path& destination) override {
    Fd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666));
    // A failure is ignored, because some file systems have no permissions and refuse fchmod().
    struct stat old {};
    if (file && ::stat(destination.c_str(), &old) == 0) ::fchmod(file.get(), old.st_mode & 07777);
    return posix_output(destination, std::move(file));
  }

  void rename(const Path& from, const Path& to) override {
    if (::rename(from.c_str(), to.c_str()) != 0) cannot("create", to);
  }

  bool can_rename_in(const Path& folder) override {
    struct stat found {};
    if (::stat(folder.c_str(), &found) != 0) return true;
    const std::lock_guard lock(mutex_);
    if (const auto known = renames_.find(found.st_dev); known != renames_.end()) {
      return known->second;
    }
    const Path from = folder / temporary_name();
    const Path to = folder / temporary_name();
    if (!Fd(::open(from.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666))) return true;
    const int error = ::rename(from.c_str(), to.c_str()) == 0 ? 0 : errno;
    ::unlink((error == 0 ? to : from).c_str());
    return renames_[found.st_dev] = error != ENOSYS && error != ENOTSUP && error != EPERM;
  }

  void remove_file(const Path& path) override {
    if (::unlink(path.c_str()) != 0 && !is_gone(errno)) cannot("remove", path);
  }

  void create_folder(const Path& folder) override {
    if (::mkdir(folder.c_str(), 0777) != 0 && errno != EEXIST) cannot("create", folder);
  }

  void remove_empty_folder(const Path& folder) noexcept override { ::rmdir(folder.c_str()); }

  std::error_code prepare_root(const Path& folder) override {
    std::error_code error;
    if (fs::create_directories(folder, error)) {
      // A checkpoint in it is durable only once the new folder's own name is.
      const Fd parent(::open((folder / "..").c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
      if (parent) ::fsync(parent.get());
    }
    if (error || ::access(folder.c_str(), R_OK | W_OK | X_OK) == 0) return error;
    return {errno, std::generic_category()};
  }

  void sync_name(const Path& path) override {
    const Path parent = path.has_parent_path() ? path.parent_path() : ".";
    const Fd fd(::open(parent.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    // These two errors come from file systems that cannot sync a folder.
    const auto is_unsupported = [] { return errno == EINVAL || errno == ENOSYS; };
    if (!fd || (::fsync(fd.get()) != 0 && !is_unsupported())) cannot("sync", parent);
  }

  std::vector<std::string> list(const Path& folder) override {
    std::vector<std::string> names;
    std::error_code error;
    for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
         entry.increment(error)) {
      if (names.size() == max_folder_entries) {
        cannot("list the millions of files in", folder, E2BIG);
      }
      names.push_back(entry->path().filename());
    }
    if (error && !is_gone(error.value())) cannot("list", folder, error.value());
    std::ranges::sort(names);
    return names;
  }

  std::optional<Status> status(const Path& path) noexcept override {
    using namespace std::chrono;
    struct stat found {};
    if (::lstat(path.c_str(), &found) != 0) return std::nullopt;
    const bool is_link = S_ISLNK(found.st_mode);
    if (is_link && ::stat(path.c_str(), &found) != 0) return std::nullopt;
    return Status{S_ISDIR(found.st_mode), is_link, static_cast<std::uint64_t>(found.st_size),
                  sys_seconds(seconds(found.st_mtim.tv_sec)) + nanoseconds(found.st_mtim.tv_nsec)};
  }

  bool exists(const Path& path) override { return fs::exists(path); }

 private:
  std::mutex mutex_;               // Guards `renames_`.
  std::map<dev_t, bool> renames_;  // What a trial has shown of each file system.
};

}  // namespace

std::unique_ptr<InputFile> posix_input(const Storage::Path& path, Fd file) {
  const int error = errno;
  return std::make_unique<PosixInput>(path, std::move(file), error);
}

std::unique_ptr<OutputFile> posix_output(const Storage::Path& path, Fd file) {
  if (!file) cannot("create", path);
  return std::make_unique<PosixOutput>(path, std::move(file));
}

Storage& Storage::posix() {
  // A background writer that is stuck may still use it while the process exits.
  static auto* const storage = new PosixStorage;
  return *storage;
}

}  // namespace regroup::checkpoint
