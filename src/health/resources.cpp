#include "src/health/resources.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>

#include "regroup/errors.hpp"

namespace regroup {
namespace {

/// The number that follows the word `key` in a file, or the file's first word if there is no key.
std::optional<std::uint64_t> number_in(const std::string& path, std::string_view key = {}) {
  std::ifstream file(path);
  for (std::string word; !key.empty() && file >> word && word != key;) continue;
  std::uint64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// What is left under the limit of a control group, of either version. Empty if it has no limit.
std::optional<std::uint64_t> room_in(const std::string& folder, bool is_v2) {
  const auto limit = number_in(folder + (is_v2 ? "/memory.max" : "/memory.limit_in_bytes"));
  const auto used = number_in(folder + (is_v2 ? "/memory.current" : "/memory.usage_in_bytes"));
  if (!limit || !used) return std::nullopt;
  const std::uint64_t cached =
      number_in(folder + "/memory.stat", is_v2 ? "inactive_file" : "total_inactive_file")
          .value_or(0);
  return *limit - std::min(*limit, *used - std::min(*used, cached));
}

std::uint64_t available_memory_under(const std::string& root) {
  std::uint64_t bytes = number_in(root + "/proc/meminfo", "MemAvailable:").value_or(0) << 10;
  std::ifstream groups(root + "/proc/self/cgroup");
  // Each line is NUMBER:CONTROLLERS:PATH. A scheduler may set the limit on any group along the
  // path, and a container sees its own group at the top.
  for (std::string line; std::getline(groups, line);) {
    const bool is_v2 = line.starts_with("0::");
    if (!is_v2 && line.find(":memory:") == std::string::npos) continue;
    const std::string top = root + (is_v2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory");
    for (std::string path = line.substr(line.rfind(':') + 1) + '/'; path.starts_with('/');) {
      path.erase(path.rfind('/'));
      bytes = std::min(bytes, room_in(top + path, is_v2).value_or(bytes));
    }
  }
  return bytes;
}

}  // namespace

std::uint64_t available_memory() { return available_memory_under(""); }

void require_descriptors(int count, std::string_view purpose) {
  const int limit = ::getdtablesize();
  int unused = 0;
  for (int fd = limit - 1; fd >= 0 && unused < count; --fd) {
    if (::fcntl(fd, F_GETFD) < 0) ++unused;
  }
  if (unused == count) return;
  throw Terminated(Terminated::Reason::failed,
                   fmt::format("this process needs {} more descriptors {}, but has {} left under "
                               "its limit of {} (ulimit -n)",
                               count, purpose, unused, limit));
}

}  // namespace regroup
