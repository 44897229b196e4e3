#include "src/checkpoint/memory_storage.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "src/checkpoint/names.hpp"
#include "src/checkpoint/posix_files.hpp"

namespace regroup::checkpoint {
namespace {

Fd duplicate(const Fd& file) {
  Fd copy(::fcntl(file.get(), F_DUPFD_CLOEXEC, 0));
  if (!copy) throw_errno("cannot open a file in memory");
  return copy;
}

}  // namespace

std::shared_ptr<const Fd> MemoryStorage::find(const Path& path) const {
  const std::lock_guard lock(mutex_);
  const auto found = files_.find(path);
  return found == files_.end() ? nullptr : found->second;
}

void MemoryStorage::adopt(const Path& path, Fd file) {
  const std::lock_guard lock(mutex_);
  files_[path] = std::make_shared<const Fd>(std::move(file));
}

MemoryStorage::Files MemoryStorage::files() const {
  const std::lock_guard lock(mutex_);
  return files_;
}

void MemoryStorage::prune(const Id& best, std::int64_t pinned_step, bool frees) {
  std::unique_lock lock(mutex_);
  if (best < best_) return;  // The request is that of an evicted member, or has been overtaken.
  if (best_ && best_->step <= pinned_step) pinned_ = best_;
  if (best.step <= pinned_step) pinned_.reset();
  best_ = best;
  std::vector<std::shared_ptr<const Fd>> surplus;
  std::erase_if(files_, [&](const auto& entry) {
    const auto id = parse_folder_name(entry.first.parent_path().filename().native());
    if (!id || *id >= best || id == pinned_) return false;
    if (frees) surplus.push_back(entry.second);
    return true;
  });
  lock.unlock();
  // Closing would not do: a forked child, such as a data loader's worker, holds the file too.
  for (const auto& file : surplus) std::ignore = ::ftruncate(file->get(), 0);
}

std::unique_ptr<InputFile> MemoryStorage::open(const Path& path) {
  const std::shared_ptr<const Fd> file = find(path);
  if (!file) throw Damaged(path.filename().native() + " is missing");
  return posix_input(path, duplicate(*file));
}

std::unique_ptr<OutputFile> MemoryStorage::create(const Path& path, const Path& destination) {
  Fd file(::memfd_create("regroup-checkpoint", MFD_CLOEXEC));
  if (!file) throw_errno("cannot create a file in memory");
  std::unique_ptr<OutputFile> output = posix_output(destination, duplicate(file));
  adopt(path, std::move(file));
  return output;
}

void MemoryStorage::rename(const Path& from, const Path& to) {
  std::unique_lock lock(mutex_);
  auto entry = files_.extract(from);
  if (!entry) throw std::system_error(ENOENT, std::generic_category(), to.native());
  files_[to] = entry.mapped();
  lock.unlock();
  if (on_rename_) on_rename_(to, *entry.mapped());
}

void MemoryStorage::remove_file(const Path& path) {
  const std::lock_guard lock(mutex_);
  files_.erase(path);
}

std::vector<std::string> MemoryStorage::list(const Path& folder) {
  const std::lock_guard lock(mutex_);
  return names_in(folder, files_);
}

std::optional<Storage::Status> MemoryStorage::status(const Path& path) noexcept {
  const std::shared_ptr<const Fd> file = find(path);
  struct stat found {};
  if (!file || ::fstat(file->get(), &found) != 0) return Status{.is_folder = true};
  return Status{.bytes = static_cast<std::uint64_t>(found.st_size)};
}

}  // namespace regroup::checkpoint
