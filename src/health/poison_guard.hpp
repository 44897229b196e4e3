#pragma once

#include <cstddef>
#include <memory>
#include <span>

namespace regroup {

/// Lets the process outlive a SIGBUS in a range of host memory, as an uncorrectable memory error
/// raises: the page is replaced by a fresh one, and noted as lost.
///
/// The first guard installs the handler. A SIGBUS anywhere else, or in a page that a guard covers
/// only in part, goes to the handler that was there before.
class PoisonGuard {
 public:
  PoisonGuard() = default;
  explicit PoisonGuard(std::span<std::byte> memory);

  /// A range that holds every page lost since the last call. Usually empty.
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
