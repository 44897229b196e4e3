#include "src/checkpoint/files.hpp"

#include <fmt/core.h>

#include <atomic>

#include "src/checkpoint/names.hpp"

namespace regroup::checkpoint {
namespace {

namespace fs = std::filesystem;

std::atomic<std::uint64_t> total_written = 0;

}  // namespace

std::string InputFile::read_start(std::size_t bytes) const {
  std::string text(bytes, '\0');
  read(0, std::as_writable_bytes(std::span(text)));
  return text;
}

void InputFile::reject(std::string_view problem) const {
  throw Damaged(fmt::format("{} {}", path_.filename().native(), problem));
}

PendingFile::PendingFile(Storage& storage, fs::path path)
    : storage_(storage),
      path_(std::move(path)),
      temporary_(path_.parent_path() / temporary_name()),
      file_(storage.create(temporary_, path_)) {}

PendingFile::~PendingFile() {
  // Close first, because NFS keeps a file that is removed while open, under another name.
  file_.reset();
  if (!temporary_.empty()) discard_file(storage_, temporary_);
}

void PendingFile::append(std::string_view bytes) {
  file_->append(bytes);
  total_written += bytes.size();
}

void PendingFile::close() {
  if (file_) std::exchange(file_, nullptr)->sync_and_close();
}

void PendingFile::commit() {
  close();
  rename();
  storage_.sync_name(path_);
}

void PendingFile::rename() {
  storage_.rename(temporary_, path_);
  temporary_.clear();
}

std::uint64_t bytes_written() noexcept { return total_written; }

void replace_file(Storage& storage, const fs::path& path, std::string_view contents) {
  PendingFile file(storage, path);
  file.append(contents);
  file.commit();
}

void make_folder(Storage& storage, const fs::path& folder) {
  fs::path path;
  for (const fs::path& component : folder) {
    path /= component;
    if (storage.status(path)) continue;
    storage.create_folder(path);
    storage.sync_name(path);
  }
}

void discard_file(Storage& storage, const fs::path& path) noexcept try {
  storage.remove_file(path);
} catch (const std::system_error&) {
  // A file that stays behind only takes room.
}

}  // namespace regroup::checkpoint
