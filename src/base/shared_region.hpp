#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "src/base/posix.hpp"

namespace regroup {

/// Names a descriptor of a process on this machine. The inode guards against a reused number.
struct FdHandle {
  std::int32_t pid = 0;
  std::int32_t fd = -1;
  std::uint64_t inode = 0;

  static FdHandle of(const Fd& fd);

  /// Opens the same file here. Empty if its owner has closed it or is gone; throws
  /// std::system_error if this process has run out of descriptors.
  Fd open(int flags) const;
};

/// Zeroed shared memory with one writer. It is sealed, so readers can neither write nor resize it,
/// and has no name, so it vanishes with its last mapping.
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
