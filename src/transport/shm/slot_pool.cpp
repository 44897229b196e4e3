#include "src/transport/shm/slot_pool.hpp"

#include <algorithm>

namespace regroup::transport {

std::optional<std::size_t> SlotPool::lend(const Borrower& borrower, std::uint32_t round) noexcept {
  // A busy channel keeps its slots, and knows without asking its peers when each is free.
  auto* loan = std::ranges::find_if(loans_, [&](const Loan& each) {
    return each.borrower == &borrower && (round - each.round) % slot_count == 0;
  });
  if (loan == loans_.end()) {
    // The first that will do, since the later ones may not have taken any memory yet.
    loan = std::ranges::find_if(loans_, [&](const Loan& each) {
      return each.borrower == nullptr ||
             (each.borrower != &borrower && each.borrower->has_been_read(each.round));
    });
  }
  if (loan == loans_.end()) return std::nullopt;
  *loan = {&borrower, round};
  return loan - loans_.begin();
}

}  // namespace regroup::transport
