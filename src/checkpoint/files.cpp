#include "src/checkpoint/files.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <system_error>

#include "src/checkpoint/limits.hpp"
#include "src/checkpoint/names.hpp"
#include "src/checkpoint/store.hpp"

namespace regroup::checkpoint {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void cannot(std::string_view verb, const fs::path& path, int error = errno) {
  throw std::system_error(error, std::generic_category(),
                          fmt::format("cannot {} {}", verb, path.native()));
}

/// A network file system says ESTALE of what another host has removed.
bool is_gone(int error) { return error == ENOENT || error == ESTALE; }

std::atomic<std::uint64_t> total_written = 0;

}  // namespace

std::uint64_t bytes_written() noexcept { return total_written; }

void sync_name(const fs::path& path) {
  const fs::path parent = path.has_parent_path() ? path.parent_path() : ".";
  const Fd fd(::open(parent.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // EINVAL comes from file systems that have no such operation.
  if (!fd || (::fsync(fd.get()) != 0 && errno != EINVAL)) cannot("sync", parent);
}

PendingFile::PendingFile(fs::path path)
    : path_(std::move(path)),
      temporary_(path_.parent_path() / temporary_name()),
      fd_(::open(temporary_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666)) {
  if (!fd_) cannot("create", path_);
  // Some file systems have no modes, and refuse.
  if (struct stat old{}; ::stat(path_.c_str(), &old) == 0) ::fchmod(fd_.get(), old.st_mode & 07777);
}

PendingFile::~PendingFile() {
  fd_ = Fd();  // NFS keeps a file that is removed while open, under another name.
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void PendingFile::append(const void* data, std::size_t bytes) {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t written = ::write(fd_.get(), static_cast<const char*>(data) + done, bytes - done);
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) cannot("write", path_, written == 0 ? ENOSPC : errno);
    done += written;
    total_written += written;
  }
}

void PendingFile::close() {
  if (!fd_) return;
  if (::fsync(fd_.get()) != 0 || ::close(fd_.release()) != 0) cannot("write", path_);
}

void PendingFile::commit() {
  close();
  rename();
  sync_name(path_);
}

void PendingFile::rename() {
  if (::rename(temporary_.c_str(), path_.c_str()) != 0) cannot("create", path_);
  temporary_.clear();
}

// O_NONBLOCK keeps a FIFO in the file's place from hanging us.
InputFile::InputFile(fs::path path)
    : path_(std::move(path)),
      fd_(::open(path_.c_str(), O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)) {
  struct stat status {};
  if (!fd_ || ::fstat(fd_.get(), &status) != 0) fail();
  if (!S_ISREG(status.st_mode)) reject("is not a regular file");
  size_ = status.st_size;
}

void InputFile::read(std::uint64_t position, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t got = ::pread(fd_.get(), into.data(), into.size(), static_cast<off_t>(position));
    if (got < 0 && errno == EINTR) continue;
    if (got < 0) fail();
    if (got == 0) reject(fmt::format("is cut short before byte {}", position));
    position += got;
    into = into.subspan(got);
  }
}

std::string InputFile::read_start(std::size_t bytes) const {
  std::string text(bytes, '\0');
  read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

void InputFile::reject(std::string_view problem) const {
  throw Damaged(fmt::format("{} {}", path_.filename().native(), problem));
}

void InputFile::fail() const {
  const int error = errno;
  if (is_gone(error)) reject("is missing");
  for (const int damage : {EIO, EBADMSG, EUCLEAN, ELOOP, ENXIO}) {
    if (error == damage) reject("cannot be read: " + std::generic_category().message(error));
  }
  cannot("read", path_, error);
}

void replace_file(const fs::path& path, std::string_view contents) {
  PendingFile file(path);
  file.append(contents);
  file.commit();
}

void make_folder(const fs::path& folder) {
  fs::path path;
  for (const fs::path& component : folder) {
    path /= component;
    if (::access(path.c_str(), F_OK) == 0) continue;
    if (::mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) cannot("create", path);
    sync_name(path);
  }
}

void remove_file(const fs::path& path) {
  if (::unlink(path.c_str()) != 0 && !is_gone(errno)) cannot("remove", path);
}

void remove_empty_folder(const fs::path& folder) noexcept { ::rmdir(folder.c_str()); }

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    if (names.size() == max_folder_entries) cannot("list the millions of files in", folder, E2BIG);
    names.push_back(entry->path().filename());
  }
  if (error && !is_gone(error.value())) cannot("list", folder, error.value());
  std::ranges::sort(names);
  return names;
}

}  // namespace regroup::checkpoint
