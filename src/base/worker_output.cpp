#include "src/base/worker_output.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <climits>
#include <cstdio>
#include <filesystem>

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

WorkerOutput::WorkerOutput(int launcher_pid, const Fd& line) {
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
  if (streams_.empty()) return;
  stop_ = Fd(::eventfd(0, EFD_CLOEXEC));
  if (!stop_) throw_errno("cannot create an event descriptor");
  thread_ = start_thread("regroup-output", [this, line = line.get()] { serve(line); });
}

WorkerOutput::~WorkerOutput() {
  if (!thread_.joinable()) return;
  ::eventfd_write(stop_.get(), 1);
  thread_.join();
}

void WorkerOutput::serve(int line) {
  std::vector<pollfd> watched{{stop_.get(), POLLIN, 0}, {line, POLLRDHUP, 0}};
  while (::poll(watched.data(), watched.size(), -1) <= 0) continue;
  if (watched[1].revents == 0) return;
  for (Stream& stream : streams_) take_over(stream);

  // What the launcher had yet to read, and what the worker's children still write.
  do {
    watched.resize(1);
    for (Stream& stream : streams_) {
      relay(stream);
      watched.push_back({stream.pipe.get(), POLLIN, 0});
    }
  } while (::poll(watched.data(), watched.size(), -1) < 0 || watched[0].revents == 0);
}

void WorkerOutput::take_over(Stream& stream) {
  // A socket cannot be opened again, and whoever read the launcher may have died with it.
  const bool is_usable = stream.target && (readiness_of(stream.target) & (POLLERR | POLLHUP)) == 0;
  // The program's writes block as ever, so they get a description of their own.
  const std::string path =
      is_usable ? fmt::format("/proc/self/fd/{}", stream.target.get()) : "/dev/null";
  const Fd own(::open(path.c_str(), O_WRONLY | O_APPEND | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  ::fcntl(own.get(), F_SETFL, O_APPEND);
  ::dup2(own.get(), stream.number);
}

/// What the target cannot take at once is dropped.
void WorkerOutput::relay(Stream& stream) {
  std::array<char, PIPE_BUF> chunk{};
  for (int chunks = 0; chunks < 256; ++chunks) {
    const ssize_t bytes = ::read(stream.pipe.get(), chunk.data(), chunk.size());
    if (bytes == 0) stream.pipe = {};
    if (bytes <= 0) return;
    if (::write(stream.target.get(), chunk.data(), bytes) < 0) continue;
  }
}

}  // namespace regroup
