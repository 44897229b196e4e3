#pragma once

#include <functional>

namespace regroup {

/// Keeps a descriptor out of child processes, whether they only fork or also run a program.
/// Otherwise a data loader's processes would keep a dead member's sockets open, and hide its death
/// from other machines. Destroy the guard before closing the descriptor. Any thread may use it.
class ForkGuard {
 public:
  /// Calls `open`, which returns a descriptor or -1, and lets no fork happen until that is guarded.
  /// `open` must not block. It must set close-on-exec itself, because posix_spawn() runs no fork
  /// handlers.
  explicit ForkGuard(const std::function<int()>& open);
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();

  int fd() const noexcept { return fd_; }

 private:
  int fd_ = -1;
};

}  // namespace regroup
