#include "src/base/posix.hpp"

#include <fmt/core.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <fstream>
#include <system_error>

namespace regroup {

void throw_errno(const std::string& what) {
  const int error = errno;
  const std::string limit =
      error == EMFILE ? fmt::format(" under the limit of {} (ulimit -n)", ::getdtablesize()) : "";
  throw std::system_error(error, std::generic_category(), what + limit);
}

Fd::~Fd() {
  if (fd_ >= 0) ::close(fd_);
}

Mapping::~Mapping() {
  if (data_ != nullptr) ::munmap(data_, bytes_);
}

std::thread start_thread(const char* name, std::function<void()> body) {
  struct BlockedSignals {
    BlockedSignals() {
      sigset_t blocked;
      sigfillset(&blocked);
      for (const int own : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT}) sigdelset(&blocked, own);
      pthread_sigmask(SIG_SETMASK, &blocked, &before);
    }
    ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    sigset_t before{};
  } const inherited_by_the_thread;

  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

std::string random_key() {
  std::uint64_t words[2];
  if (::getentropy(words, sizeof words) != 0) throw_errno("cannot get random bytes");
  return fmt::format("{:016x}{:016x}", words[0], words[1]);
}

std::string machine_id() {
  // Read only once, so that the id stays the same even if the process later runs out of
  // descriptors.
  static const std::string boot = [] {
    std::string text;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> text;
    return text;
  }();
  const auto inode = [](const char* path) {
    struct stat status {};
    return ::stat(path, &status) == 0 ? status.st_ino : 0;
  };
  std::string id = fmt::format("{}/{}/{}/{}", boot, ::geteuid(), inode("/proc/self/ns/pid"),
                               inode("/proc/self/ns/net"));
  // Not even its own user can open the descriptors of a process that is not dumpable. Such a
  // process therefore gets an id that matches no other.
  return ::prctl(PR_GET_DUMPABLE) == 1 ? id : fmt::format("{}/{}", id, ::getpid());
}

int kernel_thread_id() noexcept { return static_cast<int>(::syscall(SYS_gettid)); }

}  // namespace regroup
