#include "recovery/control/fork_guard.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <set>

namespace regroup {
namespace {

struct Registry {
  std::mutex mutex;  ///< Guards `fds`, and is held across every fork().
  std::set<int> fds;
};

Registry& registry();

/// Points the guarded descriptors at /dev/null. They are not closed, because the child still has
/// objects that own them.
void disarm_in_child() {
  const int null = ::open("/dev/null", O_RDWR | O_CLOEXEC);
  for (const int fd : registry().fds) ::dup3(null, fd, O_CLOEXEC);
  ::close(null);
  registry().mutex.unlock();
}

Registry& registry() {
  // Never destroyed: a program may fork while it exits.
  static Registry* const instance = [] {
    ::pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                     disarm_in_child);
    return new Registry;
  }();
  return *instance;
}

}  // namespace

ForkGuard::ForkGuard(const std::function<int()>& open) {
  const std::lock_guard lock(registry().mutex);
  fd_ = open();
  if (fd_ >= 0) registry().fds.insert(fd_);
}

ForkGuard::~ForkGuard() {
  const std::lock_guard lock(registry().mutex);
  registry().fds.erase(fd_);
}

}  // namespace regroup
