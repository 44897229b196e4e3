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
    : storage_(storage), path_(std::move(path)) {
  const bool renames = storage.can_rename_in(path_.has_parent_path() ? path_.parent_path() : ".");
  if (!renames) storage.remove_file(path_);
  fs::path first = renames ? path_.parent_path() / temporary_name() : path_;
  file_ = storage.create(first, path_);
  temporary_ = std::move(first);
}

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
  if (temporary_ != path_) storage_.rename(temporary_, path_);
  temporary_.clear();
}

std::uint64_t bytes_written() noexcept { return total_written; }

void replace_file(Storage& storage, const fs::path& path, std::string_view contents) {
  PendingFile file(storage, path);
  file.append(contents);
  file.commit();
}

void copy_file(Storage& from, const fs::path& source, Storage& to, const fs::path& destination) {
  const std::unique_ptr<InputFile> input = from.open(source);
  make_folder(to, destination.parent_path());
  PendingFile output(to, destination);
  std::vector<std::byte> chunk(std::min<std::uint64_t>(input->size(), 4 << 20));
  for (std::uint64_t done = 0; done < input->size(); done += chunk.size()) {
    chunk.resize(std::min(chunk.size(), input->size() - done));
    input->read(done, chunk);
    output.append(chunk.data(), chunk.size());
  }
  output.commit();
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
