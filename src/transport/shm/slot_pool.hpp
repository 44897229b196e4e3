#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "src/transport/shm/control_block.hpp"

namespace regroup::transport {

/// Lends the slots in a member's home to its channels, so that their memory grows with how many are
/// busy at once, and is already mapped when a generation begins.
class SlotPool {
 public:
  class Borrower {
   public:
    /// Whether nobody will read its slot of that round again.
    virtual bool has_been_read(std::uint32_t round) const noexcept = 0;

   protected:
    ~Borrower() = default;
  };

  /// A slot for a round that `borrower` may publish. Empty if all are in use.
  std::optional<std::size_t> lend(const Borrower& borrower, std::uint32_t round) noexcept;

  /// Ends every loan, whoever may still be reading. Follow with ControlBlock::begin().
  void reset() noexcept { loans_ = {}; }

 private:
  struct Loan {
    const Borrower* borrower = nullptr;
    std::uint32_t round = 0;
  };

  std::array<Loan, ControlBlock::pool_slots> loans_;
};

}  // namespace regroup::transport
