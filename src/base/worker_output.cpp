#include "base/worker_output.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdio>
#include <filesystem>
#include <utility>

namespace regroup {
namespace {

/// A wrapper script may have put a file, or a pipe of its own, in its place.
bool is_pipe_to(int launcher_pid, const std::string& own) {
  std::error_code error;
  const std::filesystem::path pipe = std::filesystem::read_symlink(own, error);
  if (!pipe.string().starts_with("pipe:")) return false;
  std::filesystem::directory_iterator entry(fmt::format("/proc/{}/fd", launcher_pid), error);
  for (std::error_code closed; !error && entry != decltype(entry)(); entry.increment(error)) {
    if (std::filesystem::read_symlink(*entry, closed) == pipe) return true;
  }
  return false;
}

short readiness_of(const Fd& fd) {
  pollfd watched{fd.get(), POLLOUT, 0};
  ::poll(&watched, 1, 0);
  return watched.revents;
}

}  // namespace

WorkerOutput::WorkerOutput(int launcher_pid) {
  for (const int number : {STDOUT_FILENO, STDERR_FILENO}) {
    const std::string own = fmt::format("/proc/self/fd/{}", number);
    if (!is_pipe_to(launcher_pid, own)) continue;
    const std::string theirs = fmt::format("/proc/{}/fd/{}", launcher_pid, number);
    streams_.push_back(
        {number, Fd(::open(own.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)),
         Fd(::open(theirs.c_str(), O_WRONLY | O_APPEND | O_NONBLOCK | O_NOCTTY | O_CLOEXEC))});
    // A pipe's buffer would keep a killed worker's last lines out of the log.
    if (number == STDOUT_FILENO) std::setvbuf(stdout, nullptr, _IOLBF, 0);
  }
}

void WorkerOutput::take_over() {
  const bool is_first = !std::exchange(has_taken_over_, true);
  for (Stream& stream : streams_) {
    if (is_first) {
      // A socket cannot be opened again, and whoever read the launcher may have died with it.
      if (!stream.target || (readiness_of(stream.target) & (POLLERR | POLLHUP)) != 0) {
        stream.target = Fd(::open("/dev/null", O_WRONLY | O_CLOEXEC));
      }
      ::fcntl(stream.target.get(), F_SETFL, O_APPEND);
      ::dup2(stream.target.get(), stream.number);
    }
    // What the launcher had yet to read, and what the worker's children still write.
    std::array<char, PIPE_BUF> chunk{};
    for (int chunks = 0; chunks < 256; ++chunks) {
      const ssize_t bytes = ::read(stream.pipe.get(), chunk.data(), chunk.size());
      if (bytes <= 0) break;
      if (readiness_of(stream.target) != POLLOUT) continue;
      if (::write(stream.target.get(), chunk.data(), bytes) < 0) break;
    }
  }
}

}  // namespace regroup
