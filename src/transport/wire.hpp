#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

#include "regroup/types.hpp"

/// What the two transports have in common.
namespace regroup::transport {

/// A member, and how to reach it.
struct Contact {
  MemberId member = MemberId::none;  ///< MemberId::none for a vacant rank.
  std::string address;               ///< That member's Fabric::address().
};

/// Names a channel within a generation.
struct ChannelKey {
  std::int32_t group = 0;
  /// Roster indices of the sender and the receiver; -1 for the group's collectives.
  std::int32_t from = -1;
  std::int32_t to = -1;

  auto operator<=>(const ChannelKey&) const = default;
};

/// Says what a round belongs to. The transport carries it, and does not look inside.
using Label = std::array<std::uint64_t, 3>;

/// A member publishes at most this many rounds more than it has consumed.
inline constexpr std::uint32_t window = 2;

/// Round r lies in slot r % slot_count. Whoever may publish round r has seen every peer's round
/// r - window, so every peer has consumed round r - 2 * window: nothing needs to be acknowledged.
inline constexpr std::uint32_t slot_count = 2 * window;

/// Over the network, a round may leave out the messages that would be empty. At least one in this
/// many is full: nobody gets past it before all whom it sends to have published it.
inline constexpr std::uint32_t full_round_period = 8;

/// So no member has more than this many rounds of another unread.
inline constexpr std::uint32_t inbox_rounds = 16;
static_assert(inbox_rounds >= full_round_period + 2 * window);

/// The most that one member gives one other in a round.
inline constexpr std::size_t max_piece_bytes = std::size_t{256} << 10;

/// A peer cannot be used. Never leaves the library: the gate puts it on the fault latch.
class PeerError : public std::runtime_error {
 public:
  enum class Kind : std::uint8_t {
    unreachable,
    other_members,  ///< It has opened the same channel over other members.
  };

  PeerError(Kind kind, int entry, const std::string& evidence)
      : std::runtime_error(evidence), kind_(kind), entry_(entry) {}

  Kind kind() const noexcept { return kind_; }
  int entry() const noexcept { return entry_; }  ///< Its roster index.

 private:
  Kind kind_;
  int entry_;
};

}  // namespace regroup::transport
