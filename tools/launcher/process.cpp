#include "tools/launcher/process.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "src/base/check.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/base/unix_socket.hpp"

namespace regroup::tools {
namespace {

std::vector<std::string> environment_with(const Variables& variables) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!variables.contains({*entry, std::strcspn(*entry, "=")})) entries.emplace_back(*entry);
  }
  for (const auto& [name, value] : variables) {
    if (value) entries.push_back(name + '=' + *value);
  }
  return entries;
}

std::vector<char*> pointers_to(std::span<const std::string> strings) {
  std::vector<char*> pointers;
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

}  // namespace

void export_variables(const Variables& variables) {
  for (const auto& [name, value] : variables) {
    value ? ::setenv(name.c_str(), value->c_str(), 1) : ::unsetenv(name.c_str());
  }
}

void raise_descriptor_limit() {
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = std::max(limit.rlim_cur, std::min<rlim_t>(limit.rlim_max, 65536));
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

sigset_t block_signals(const std::vector<int>& numbers) {
  sigset_t set;
  sigemptyset(&set);
  for (const int number : numbers) sigaddset(&set, number);
  ::pthread_sigmask(SIG_BLOCK, &set, nullptr);
  return set;
}

int spawn(int& pid, std::span<const std::string> command, const Variables& variables,
          const posix_spawn_file_actions_t* actions) {
  const std::vector<std::string> environment = environment_with(variables);
  const std::vector<char*> argv = pointers_to(command);
  const std::vector<char*> envp = pointers_to(environment);
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
  const int error = posix_spawnp(&pid, argv[0], actions, &attributes, argv.data(), envp.data());
  posix_spawnattr_destroy(&attributes);
  return error;
}

std::string to_string(const Exit& exit) {
  return exit.status
             ? fmt::format("exited with status {}", *exit.status)
             : fmt::format("ended by signal {} ({})", exit.signal, ::strsignal(exit.signal));
}

Process::Process(std::span<const std::string> command, Variables variables,
                 const OutputWriter& writer, OutputRelay::Route output, OutputRelay::Route errors,
                 const std::optional<Standby>& standby)
    : out(writer, std::move(output)), err(writer, std::move(errors)) {
  variables[launcher_variable] = ipc.name();
  const Fd out_end = out.take_write_end();
  const Fd err_end = err.take_write_end();
  if (standby && adopt(*standby, variables, out_end, err_end)) return;

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, out_end.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, err_end.get(), STDERR_FILENO);
  const int error = spawn(pid_, command, variables, &actions);
  posix_spawn_file_actions_destroy(&actions);

  errno = error;
  if (error == EAGAIN || error == ENOMEM) throw_errno("cannot start a worker");
  require(error == 0, "cannot run {}: {}", quote(command.front()), std::strerror(error));
}

/// Gives the standby a process group, its pipes and its variables. Returns false if it has died.
bool Process::adopt(const Standby& standby, const Variables& variables, const Fd& output,
                    const Fd& errors) {
  std::string changes;
  for (const auto& [name, value] : variables) {
    changes += value ? name + '=' + *value : name;
    changes += '\0';
  }
  if (::setpgid(standby.pid, standby.pid) != 0) return false;
  if (unix_socket::send(standby.socket, "output", &output) &&
      unix_socket::send(standby.socket, "errors", &errors) &&
      unix_socket::send(standby.socket, changes)) {
    ::kill(standby.pid, SIGCONT);  // Whatever has stopped it would not have stopped a fresh worker.
    pid_ = standby.pid;
    is_forked_ = true;
    log::debug("process {} comes from the fork server", pid_);
    return true;
  }
  ::kill(standby.pid, SIGKILL);
  ::waitpid(standby.pid, nullptr, 0);
  return false;
}

Process::~Process() { reap(); }

void Process::signal(int number) const noexcept {
  if (!is_reaped_) ::kill(-pid_, number);
}

std::optional<Exit> Process::poll() {
  siginfo_t info{};
  while (::waitid(P_PID, pid_, &info, WSTOPPED | WCONTINUED | WNOHANG) == 0 && info.si_pid != 0) {
    stopped_ = info.si_code == CLD_STOPPED;
    info = {};
  }
  // WNOWAIT leaves the worker unreaped. So no other process can get its id, which is also the id of
  // the process group that reap() kills.
  info = {};
  if (::waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0) {
    return std::nullopt;
  }
  reap();
  return info.si_code == CLD_EXITED ? Exit{info.si_status} : Exit{std::nullopt, info.si_status};
}

/// Kills and reaps the whole process group. The launcher is a subreaper, so the group's orphans are
/// its children too.
void Process::reap() noexcept {
  if (is_reaped_) return;
  signal(SIGKILL);
  ::kill(pid_, SIGKILL);  // In case the worker has left its process group.
  is_reaped_ = true;
  ::waitpid(pid_, nullptr, 0);
  while (::waitpid(-pid_, nullptr, 0) > 0) continue;
}

}  // namespace regroup::tools
