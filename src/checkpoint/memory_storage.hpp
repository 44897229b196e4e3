#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "src/base/posix.hpp"
#include "src/checkpoint/part.hpp"
#include "src/checkpoint/storage.hpp"

namespace regroup::checkpoint {

/// A checkpoint folder in memory. Each file is a memfd, so another process can hold it too, and it
/// is gone with the last process that does. Folders exist only as parts of the files' paths. Any
/// thread.
class MemoryStorage final : public Storage {
 public:
  using Files = std::map<Path, std::shared_ptr<const Fd>>;

  /// The path of the folder. It means nothing to the real file system.
  static constexpr const char* root = "/memory";

  /// `on_rename` is told of each file that gets its final name.
  explicit MemoryStorage(std::function<void(const Path&, const Fd&)> on_rename = {})
      : on_rename_(std::move(on_rename)) {}

  /// Adds a finished file that another process has written, in place of any of that name.
  void adopt(const Path& path, Fd file);
  Files files() const;

  /// Removes every checkpoint that ranks below `best`, which must be complete. If `best` is of a
  /// later step than `pinned_step`, the last `best` of that step or earlier stays. With `frees`,
  /// the files become empty in the other processes that hold them.
  void prune(const Id& best, std::int64_t pinned_step, bool frees = true);

  std::unique_ptr<InputFile> open(const Path& path) override;
  std::unique_ptr<OutputFile> create(const Path& path, const Path& destination) override;
  void rename(const Path& from, const Path& to) override;
  void remove_file(const Path& path) override;
  void create_folder(const Path& /*folder*/) override {}
  void remove_empty_folder(const Path& /*folder*/) noexcept override {}
  std::error_code prepare_root(const Path& /*folder*/) override { return {}; }
  void sync_name(const Path& /*path*/) override {}
  std::vector<std::string> list(const Path& folder) override;
  std::optional<Status> status(const Path& path) noexcept override;
  bool exists(const Path& path) override { return find(path) != nullptr; }

 private:
  std::shared_ptr<const Fd> find(const Path& path) const;

  const std::function<void(const Path&, const Fd&)> on_rename_;
  mutable std::mutex mutex_;  // Guards the fields below.
  Files files_;
  std::optional<Id> pinned_;
  std::optional<Id> best_;
};

/// The names directly in `folder`, given a map whose keys are the paths of all files.
std::vector<std::string> names_in(const Storage::Path& folder, const auto& files) {
  const std::string prefix = folder.native() + '/';
  std::vector<std::string> names;
  for (auto at = files.lower_bound(folder); at != files.end(); ++at) {
    const std::string& path = at->first.native();
    if (!path.starts_with(prefix)) break;
    std::string name = path.substr(prefix.size(), path.find('/', prefix.size()) - prefix.size());
    if (names.empty() || names.back() != name) names.push_back(std::move(name));
  }
  return names;
}

}  // namespace regroup::checkpoint
