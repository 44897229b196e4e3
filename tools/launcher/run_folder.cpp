#include "tools/launcher/run_folder.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <fstream>
#include <iomanip>

#include "src/base/check.hpp"
#include "src/base/units.hpp"

namespace regroup::tools {
namespace {

// One line: the format's name and version, the coordinator's address, and the job's key.
constexpr const char* file_name = "contact";
constexpr std::string_view format = "regroup-contact-1";
constexpr int max_word_bytes = 512;

}  // namespace

RunFolder::RunFolder(const std::filesystem::path& folder, const Contact& contact)
    : file_(std::filesystem::absolute(folder) / file_name) {
  const std::string name = quote(folder.string());
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  require(!error, "cannot make the run folder {}: {}", name, error.message());
  lock_ = Fd(::open(file_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600));
  require(static_cast<bool>(lock_), "cannot write in the run folder {}: {}", name,
          std::strerror(errno));
  require(::flock(lock_.get(), LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK,
          "another job is running in {}", name);
  write(contact);
}

void RunFolder::write(const Contact& contact) {
  const std::string line =
      contact.coordinator.empty()
          ? ""
          : fmt::format("{} {} {}\n", format, contact.coordinator, contact.job_key);
  if (::fchmod(lock_.get(), 0600) != 0 || ::ftruncate(lock_.get(), 0) != 0 ||
      ::pwrite(lock_.get(), line.data(), line.size(), 0) != std::ssize(line)) {
    throw_errno("cannot write " + file_.string());
  }
}

RunFolder::~RunFolder() { ::unlink(file_.c_str()); }

bool RunFolder::has_contact(const std::filesystem::path& folder) {
  return std::filesystem::exists(folder / file_name);
}

Contact RunFolder::read(const std::filesystem::path& folder) {
  std::ifstream file(folder / file_name);
  require(file.is_open(), "no job of yours is running in {}; start it with --run-dir",
          quote(folder.string()));
  std::string found;
  std::string address;
  for (std::string* word : {&found, &address}) file >> std::setw(max_word_bytes) >> *word;
  require(!found.empty(), "the job in {} has no coordinator yet", quote(folder.string()));
  std::string key(max_word_bytes, '\0');
  require(file && found == format, "{} is not a job's contact file of this version",
          quote((folder / file_name).string()));
  key.resize(file.read(key.data(), max_word_bytes).gcount());
  return {address, std::string(trim(key))};
}

}  // namespace regroup::tools
