#include "src/base/user_key.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <optional>

#include "src/base/check.hpp"
#include "src/base/options.hpp"
#include "src/base/posix.hpp"
#include "src/base/units.hpp"

namespace regroup {
namespace {

/// Creates `folder` if it is missing, and returns whether it is a folder of this user's alone.
/// Another user may have created a folder or a link of that name first.
bool make_private_folder(const std::filesystem::path& folder) {
  ::mkdir(folder.c_str(), 0700);
  struct stat status {};
  return ::lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == ::geteuid() && (status.st_mode & 077) == 0;
}

/// The home folder comes from the password database and not from $HOME, because launchers may set
/// $HOME differently for the processes of one user.
std::optional<std::filesystem::path> state_folder() {
  std::array<char, 16384> strings{};
  passwd entry{};
  passwd* found = nullptr;
  ::getpwuid_r(::geteuid(), &entry, strings.data(), strings.size(), &found);
  std::error_code error;
  if (found == nullptr || !std::filesystem::is_directory(entry.pw_dir, error)) return std::nullopt;
  const auto folder = std::filesystem::path(entry.pw_dir) / ".local/state/regroup";
  std::filesystem::create_directories(folder.parent_path(), error);
  return make_private_folder(folder) ? std::optional(folder) : std::nullopt;
}

/// Reads the key in `folder`, and creates it first if it is missing. Empty on failure. If several
/// processes create a key at once, only one link() succeeds, and all of them read that key.
std::string key_in(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "key";
  if (::access(path.c_str(), F_OK) != 0) {
    const std::string fresh = random_key();
    const std::filesystem::path draft = folder / ("draft-" + random_key());
    const Fd file(::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
    if (file && ::write(file.get(), fresh.data(), fresh.size()) == std::ssize(fresh) &&
        ::fsync(file.get()) == 0) {
      static_cast<void>(::link(draft.c_str(), path.c_str()) == 0);
    }
    ::unlink(draft.c_str());
  }
  std::string key;
  std::ifstream(path) >> key;
  return key;
}

}  // namespace

std::filesystem::path private_temporary_folder() {
  auto folder =
      absolute(std::filesystem::temp_directory_path() / fmt::format("regroup-{}", ::geteuid()));
  if (make_private_folder(folder)) return folder;
  throw std::runtime_error(quote(folder.string()) + " is not a folder of this user's alone");
}

bool needs_folder_key(const Options& options) {
  if (options.checkpoint_dir.empty()) return false;
  if (!options.rendezvous.empty()) {
    return !is_loopback(parse_etcd_url(options.rendezvous).endpoints.front().host);
  }
  const std::string& address = options.coordinator.empty() ? options.master : options.coordinator;
  return !address.empty() && !is_loopback(parse_address(address).host);
}

std::string folder_key(const std::filesystem::path& checkpoint_dir) {
  const std::filesystem::path folder = checkpoint_dir / ".regroup";
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  std::string key = key_in(folder);
  struct stat status {};
  require(!key.empty() && ::lstat((folder / "key").c_str(), &status) == 0 &&
              S_ISREG(status.st_mode) && status.st_uid == ::geteuid() &&
              (status.st_mode & 077) == 0,
          "{} cannot hold a key that only this user can read: give every node the same "
          "REGROUP_JOB_KEY or --job-key-file",
          quote(folder.string()));
  return key;
}

std::string user_key() {
  const std::optional<std::filesystem::path> home = state_folder();
  std::string key = home ? key_in(*home) : "";
  if (key.empty()) key = key_in(private_temporary_folder());
  if (key.empty()) throw std::runtime_error("cannot store a key for the job; set REGROUP_JOB_KEY");
  return key;
}

}  // namespace regroup
