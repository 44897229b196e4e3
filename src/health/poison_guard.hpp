#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace regroup {

/// Lets the process survive the SIGBUS that an uncorrectable memory error raises in a range of host
/// memory. The signal handler replaces the bad page by a zeroed one, and records the page as lost.
///
/// The first guard installs the handler, which runs on whichever thread touches the page. A SIGBUS
/// anywhere else, or in a page that a guard covers only in part, goes to the previous handler.
class PoisonGuard {
 public:
  PoisonGuard() = default;
  explicit PoisonGuard(std::span<std::byte> memory);

  /// Returns a range that contains every page lost since the last call. It is usually empty.
  std::span<std::byte> take_lost() noexcept;

  /// Whether some guard would replace the page at `address`.
  static bool covers(const void* address) noexcept;

  /// Makes the page at `address` raise a real SIGBUS when it is next touched.
  static void poison(void* address);

  struct Slot;

 private:
  struct Release {
    void operator()(Slot* slot) const noexcept;
  };

  std::unique_ptr<Slot, Release> slot_;
};

}  // namespace regroup
