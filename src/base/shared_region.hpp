#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "src/base/posix.hpp"

namespace regroup {

/// Identifies a descriptor of some process on this machine, so that another process can open the
/// same file. The inode detects a descriptor number that has been reused for another file.
struct FdHandle {
  std::int32_t pid = 0;
  std::int32_t fd = -1;
  std::uint64_t inode = 0;

  static FdHandle of(const Fd& fd);

  /// Opens the same file in this process. Empty if the owner has closed the descriptor or is gone.
  /// Throws std::system_error if this process has run out of descriptors.
  Fd open(int flags) const;
};

/// Zeroed shared memory that only its creator can write. The kernel's file seals (see fcntl(2))
/// keep readers from writing or resizing it. It has no name, so it is freed with its last mapping.
/// Any thread.
class SharedRegion {
 public:
  /// `label` shows in /proc/PID/maps. Throws std::system_error.
  SharedRegion(const char* label, std::size_t bytes);

  std::byte* data() const noexcept { return mapping_.data(); }
  std::size_t size() const noexcept { return mapping_.size(); }
  const FdHandle& handle() const noexcept { return handle_; }

  /// Maps a region read-only. The mapping outlives the region's owner. Empty if the owner has
  /// dropped the region or is gone, or if it is smaller than `bytes`.
  static std::optional<Mapping> map(const FdHandle& handle, std::size_t bytes);

 private:
  Fd fd_;
  Mapping mapping_;
  FdHandle handle_;
};

}  // namespace regroup
