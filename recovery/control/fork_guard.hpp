#pragma once

#include <functional>

namespace regroup {

/// While it lives, neither a forked child nor a program that one runs holds on to a descriptor.
/// Otherwise a data loader's processes would keep a dead member's sockets open, and hide its death
/// from other machines. Destroy it before closing the descriptor. Any thread.
class ForkGuard {
 public:
  /// No fork comes between `open` and the guard. It must not block, and must set close-on-exec
  /// itself, as posix_spawn() waits for no lock. It returns a descriptor, or -1.
  explicit ForkGuard(const std::function<int()>& open);
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();

  int fd() const noexcept { return fd_; }

 private:
  int fd_ = -1;
};

}  // namespace regroup
