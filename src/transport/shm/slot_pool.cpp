#include "src/transport/shm/slot_pool.hpp"

#include <algorithm>

namespace regroup::transport {

std::optional<std::size_t> SlotPool::lend(const Borrower& borrower, std::uint32_t round) noexcept {
  // A busy channel reuses its own slots in rotation. It need not ask its peers: see slot_count.
  auto* loan = std::ranges::find_if(loans_, [&](const Loan& each) {
    return each.borrower == &borrower && (round - each.round) % slot_count == 0;
  });
  if (loan == loans_.end()) {
    // Take the first free slot, since later slots may never have been touched, and so use no
    // memory.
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
