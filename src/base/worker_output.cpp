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

/// Whether the descriptor at the path `own` is a pipe that the launcher holds too. A wrapper script
/// may have redirected it to a file, or to a pipe of its own.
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

WorkerOutput::WorkerOutput(int launcher_pid, const Fd& launcher_socket) {
  for (const int number : {STDOUT_FILENO, STDERR_FILENO}) {
    const std::string own = fmt::format("/proc/self/fd/{}", number);
    if (!is_pipe_to(launcher_pid, own)) continue;
    const std::string theirs = fmt::format("/proc/{}/fd/{}", launcher_pid, number);
    outputs_.push_back(
        {number, Fd(::open(own.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC)),
         Fd(::open(theirs.c_str(), O_WRONLY | O_APPEND | O_NONBLOCK | O_NOCTTY | O_CLOEXEC))});
    // A pipe's buffer would keep a killed worker's last lines out of the log.
    if (number == STDOUT_FILENO) std::setvbuf(stdout, nullptr, _IOLBF, 0);
  }
  if (outputs_.empty()) return;
  stop_ = Fd(::eventfd(0, EFD_CLOEXEC));
  if (!stop_) throw_errno("cannot create an event descriptor");
  thread_ = start_thread("regroup-output", [this, launcher_socket = launcher_socket.get()] {
    serve(launcher_socket);
  });
}

WorkerOutput::~WorkerOutput() {
  if (!thread_.joinable()) return;
  ::eventfd_write(stop_.get(), 1);
  thread_.join();
}

void WorkerOutput::serve(int launcher_socket) {
  std::vector<pollfd> watched{{stop_.get(), POLLIN, 0}, {launcher_socket, POLLRDHUP, 0}};
  while (::poll(watched.data(), watched.size(), -1) <= 0) continue;
  if (watched[1].revents == 0) return;
  for (Output& output : outputs_) redirect(output);

  // Relay what the launcher had not yet read, and what the worker's children still write to the
  // pipes.
  do {
    watched.resize(1);
    for (Output& output : outputs_) {
      relay(output);
      watched.push_back({output.pipe.get(), POLLIN, 0});
    }
  } while (::poll(watched.data(), watched.size(), -1) < 0 || watched[0].revents == 0);
}

void WorkerOutput::redirect(Output& output) {
  // The target is missing if it was a socket, which cannot be opened through /proc. It is broken if
  // the process that read the launcher's output has died too.
  const bool is_usable = output.target && (readiness_of(output.target) & (POLLERR | POLLHUP)) == 0;
  // The program expects blocking writes, but `target` must not block. So the program gets an open
  // file description of its own.
  const std::string path =
      is_usable ? fmt::format("/proc/self/fd/{}", output.target.get()) : "/dev/null";
  const Fd own(::open(path.c_str(), O_WRONLY | O_APPEND | O_NONBLOCK | O_NOCTTY | O_CLOEXEC));
  ::fcntl(own.get(), F_SETFL, O_APPEND);
  ::dup2(own.get(), output.number);
}

/// Copies from the pipe to the target. Whatever the target cannot take at once is dropped.
void WorkerOutput::relay(Output& output) {
  std::array<char, PIPE_BUF> chunk{};
  for (int chunks = 0; chunks < 256; ++chunks) {
    const ssize_t bytes = ::read(output.pipe.get(), chunk.data(), chunk.size());
    if (bytes == 0) output.pipe = {};
    if (bytes <= 0) return;
    if (::write(output.target.get(), chunk.data(), bytes) < 0) continue;
  }
}

}  // namespace regroup
