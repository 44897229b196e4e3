#include "tools/launcher/scratch_folder.hpp"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <vector>

#include "src/base/check.hpp"
#include "src/base/user_key.hpp"

namespace regroup::tools {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view prefix = "run-";

/// The names sort in the order of their creation.
std::string new_name() {
  timespec now{};
  ::clock_gettime(CLOCK_REALTIME, &now);
  return fmt::format("{}{:%Y%m%d-%H%M%S}.{:03}-{}", prefix, fmt::gmtime(now.tv_sec),
                     now.tv_nsec / 1'000'000, ::getpid());
}

std::vector<fs::path> newest_first(const fs::path& parent) {
  std::vector<fs::path> folders;
  for (const fs::path& path : fs::directory_iterator(parent)) {
    if (path.filename().string().starts_with(prefix)) folders.push_back(path);
  }
  std::ranges::sort(folders, std::greater());
  return folders;
}

/// Returns an empty Fd if the lock is not free. The launcher and every journal writer hold a shared
/// lock, so an exclusive lock shows that the job has ended.
Fd try_lock(const fs::path& folder, int kind) {
  Fd fd(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  return fd && ::flock(fd.get(), kind | LOCK_NB) == 0 ? std::move(fd) : Fd();
}

}  // namespace

ScratchFolder::ScratchFolder() {
  const fs::path parent = private_temporary_folder();
  path_ = parent / new_name();
  fs::create_directory(path_);
  lock_ = try_lock(path_, LOCK_SH);

  const std::vector<fs::path> folders = newest_first(parent);
  for (std::size_t i = most_kept; i < folders.size(); ++i) {
    std::error_code another_launcher_was_first;
    if (const Fd lock = try_lock(folders[i], LOCK_EX))
      fs::remove_all(folders[i], another_launcher_was_first);
  }
}

fs::path ScratchFolder::latest() {
  const std::vector<fs::path> folders = newest_first(private_temporary_folder());
  require(!folders.empty(), "name the job's run folder; no job has run here without one");
  return folders.front();
}

}  // namespace regroup::tools
