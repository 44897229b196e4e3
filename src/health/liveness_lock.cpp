#include "src/health/liveness_lock.hpp"

#include <fmt/core.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <csignal>
#include <sstream>

#include "src/base/check.hpp"

namespace regroup {
namespace {

// glibc and the kernel keep a robust mutex's state in its first word: the holder's thread id, and
// the bits FUTEX_WAITERS and FUTEX_OWNER_DIED.
static_assert(offsetof(pthread_mutex_t, __data.__lock) == 0);

std::atomic<std::uint32_t>& word_of(std::byte* mutex) {
  return *reinterpret_cast<std::atomic<std::uint32_t>*>(mutex);
}

bool is_held(std::uint32_t word) { return (word & FUTEX_TID_MASK) != 0; }

}  // namespace

LivenessLock::LivenessLock() : region_("regroup-liveness", sizeof(pthread_mutex_t)) {
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  REGROUP_CHECK(pthread_mutex_init(mutex(), &attributes) == 0);
  pthread_mutexattr_destroy(&attributes);
}

std::string LivenessLock::address() const {
  const FdHandle& handle = region_.handle();
  return fmt::format("{} {} {} {}", machine_id(), handle.pid, handle.fd, handle.inode);
}

void LivenessLock::hold() {
  REGROUP_CHECK(pthread_mutex_lock(mutex()) == 0);
  // The kernel wakes a waiter only if this bit is set. Watchers map the mutex read-only, so they
  // cannot set the bit themselves.
  word_of(region_.data()) |= FUTEX_WAITERS;
}

void LivenessLock::release() { pthread_mutex_unlock(mutex()); }

bool LivenessLockView::is_on_this_machine(const std::string& address) {
  return address.starts_with(machine_id() + ' ');
}

bool LivenessLockView::is_of_this_process(const std::string& address) {
  return address.starts_with(fmt::format("{} {} ", machine_id(), ::getpid()));
}

std::optional<LivenessLockView> LivenessLockView::open(const std::string& address) {
  std::istringstream fields(address);
  std::string machine;
  FdHandle handle;
  if (!(fields >> machine >> handle.pid >> handle.fd >> handle.inode) || machine != machine_id()) {
    return std::nullopt;
  }
  std::optional<Mapping> mapping = SharedRegion::map(handle, sizeof(pthread_mutex_t));
  if (!mapping) return std::nullopt;
  return LivenessLockView(std::move(*mapping));
}

bool LivenessLockView::kill_owner(const std::string& address) noexcept try {
  std::string machine;
  pid_t pid = 0;
  std::istringstream(address) >> machine >> pid;
  if (pid <= 0 || pid == ::getpid()) return false;
  // The pid may have been reused. So the pidfd is opened first: if the liveness lock still opens
  // after that, the pidfd refers to the lock's owner.
  // The wheel's headers do not name these calls, which have one number on all architectures.
  constexpr long pidfd_send_signal = 424;
  constexpr long pidfd_open = 434;
  const Fd process(static_cast<int>(::syscall(pidfd_open, pid, 0)));
  if (!open(address)) return false;
  return (process ? ::syscall(pidfd_send_signal, process.get(), SIGKILL, nullptr, 0)
                  : ::kill(pid, SIGKILL)) == 0;
} catch (const std::exception&) {
  return false;  // This process is out of descriptors.
}

bool LivenessLockView::is_released() const noexcept { return !is_held(word_of(mapping_.data())); }

void LivenessLockView::wait() const noexcept {
  const std::uint32_t word = word_of(mapping_.data());
  if (is_held(word)) ::syscall(SYS_futex, mapping_.data(), FUTEX_WAIT, word, nullptr);
}

void LivenessLockView::wake() const noexcept {
  ::syscall(SYS_futex, mapping_.data(), FUTEX_WAKE, INT_MAX);
}

LivenessWatch::LivenessWatch(LivenessLockView liveness_lock, std::function<void()> on_released)
    : liveness_lock_(std::move(liveness_lock)),
      thread_(start_thread("regroup-watch", [this, on_released = std::move(on_released)] {
        while (!cancelled_ && !liveness_lock_.is_released()) liveness_lock_.wait();
        liveness_lock_.wake();  // The kernel wakes only one watcher, which wakes the others.
        returned_ = true;
        if (!cancelled_) on_released();
      })) {}

LivenessWatch::~LivenessWatch() {
  cancelled_ = true;
  // This process cannot change the futex word, so a wake-up that comes just before the thread
  // sleeps is lost. The wake-up is therefore repeated until the thread has stopped waiting.
  while (!returned_) {
    liveness_lock_.wake();
    std::this_thread::yield();
  }
  thread_.join();
}

}  // namespace regroup
