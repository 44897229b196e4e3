#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "src/transport/shm/control_block.hpp"

namespace regroup::transport {

/// Lends the slots in a member's control block to its channels. That way the memory for large
/// payloads depends on how many channels are busy at once, not on how many exist, and is already
/// mapped when a generation begins. One thread at a time.
class SlotPool {
 public:
  class Borrower {
   public:
    /// Whether every reader has finished with the borrower's slot of `round`.
    virtual bool has_been_read(std::uint32_t round) const noexcept = 0;

   protected:
    ~Borrower() = default;
  };

  /// The index of a slot for `round`, which `borrower` must be free to post. Returns nothing if all
  /// slots are in use.
  std::optional<std::size_t> lend(const Borrower& borrower, std::uint32_t round) noexcept;

  /// Ends every loan, even if a peer is still reading. Follow it with ControlBlock::begin(), which
  /// lets such a peer notice.
  void reset() noexcept { loans_ = {}; }

 private:
  struct Loan {
    const Borrower* borrower = nullptr;
    std::uint32_t round = 0;
  };

  std::array<Loan, ControlBlock::pool_slots> loans_;
};

}  // namespace regroup::transport
