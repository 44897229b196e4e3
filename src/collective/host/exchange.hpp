#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "regroup/buffer.hpp"
#include "src/transport/channel.hpp"

namespace regroup::collective {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

inline std::uint64_t chunks_in(std::size_t bytes, std::size_t chunk) {
  return (bytes + chunk - 1) / chunk;
}

inline ConstBytes bytes_of(ConstBuffer buffer) {
  return {static_cast<const std::byte*>(buffer.data()), buffer.bytes()};
}

inline Bytes bytes_of(Buffer buffer) {
  return {static_cast<std::byte*>(buffer.data()), buffer.bytes()};
}

/// Empty before the first piece and after the last.
template <class Byte>
std::span<Byte> chunk_of(std::span<Byte> whole, std::int64_t number, std::size_t chunk) {
  if (number < 0) return {};
  const std::size_t start = std::min(number * chunk, whole.size());
  return whole.subspan(start, std::min(chunk, whole.size() - start));
}

/// The one pattern that all operations are made of: each member gives each other some bytes, cut
/// into pieces of one size, a piece a round. A receiver copies what it gets, or reduces it.
/// One thread at a time.
class Exchange {
 public:
  /// What passes between this member and one other; for itself, a local copy or its own term.
  struct Leg {
    ConstBytes out;
    Bytes in;
  };

  /// How senders lay out their slots. All members of a channel choose the same.
  enum class SlotLayout : std::uint8_t {
    shared,        ///< A sender gives the same bytes to everyone to whom it gives any.
    per_receiver,  ///< A slice for each receiver.
  };

  /// Between which members on different machines a round sends a message.
  enum class Fanout : std::uint8_t {
    all,     ///< All.
    needed,  ///< Those that have a piece to pass.
    hub,     ///< This one and the hub.
  };

  explicit Exchange(transport::Channel& channel);

  /// Starts over, with empty legs and no rounds.
  std::span<Leg> reset() noexcept;

  /// Makes each round combine all members' pieces, in their order, into this member's own `in`.
  void reduce(DataType type, ReduceOp op) noexcept;

  /// Call once the legs are filled. `longest` is the longest leg on any member. If `counts` is
  /// given, the members for which it is 0 get nothing from anyone, and need no slice.
  void cut(SlotLayout layout, std::size_t longest,
           std::span<const std::size_t> counts = {}) noexcept;

  /// Like cut() for the common layout, into the same pieces as `other`.
  void cut_like(const Exchange& other) noexcept;

  /// After cut(): makes it `extra` rounds longer, in which this member's pieces come and go late.
  void delay(std::uint64_t in, std::uint64_t out, std::uint64_t extra) noexcept;

  void set_hub(int member) noexcept { hub_ = member; }

  std::uint64_t rounds() const noexcept { return rounds_; }

  /// The channel must be writable.
  void send(std::uint64_t round, const transport::Label& label, Fanout fanout);

  /// Tells the channel whom not to wait for, in what must be its next round to consume.
  void expect(std::uint64_t round, Fanout fanout) noexcept;

  /// Uses a round that has arrived. The caller consumes it.
  void receive(std::uint64_t round);

  /// Uses and consumes only the piece of a `member` on another machine, if it can do without the
  /// others'.
  void receive(std::uint64_t round, int member);

 private:
  void place_slices(std::size_t slices, std::span<const std::size_t> counts) noexcept;

  ConstBytes out(int member, std::int64_t round) const noexcept;
  Bytes in(int member, std::int64_t round) const noexcept;

  transport::Channel& channel_;
  std::vector<Leg> legs_;
  std::vector<transport::Channel::Slice> slices_;
  std::vector<std::size_t> offsets_;  // Of each member's slice in a slot.
  std::vector<const void*> terms_;
  SlotLayout layout_ = SlotLayout::shared;
  std::size_t chunk_bytes_ = 0;
  std::size_t slot_bytes_ = 0;
  std::uint64_t rounds_ = 0;
  std::int64_t in_delay_ = 0;
  std::int64_t out_delay_ = 0;
  int hub_ = 0;
  bool reduces_ = false;
  DataType type_ = DataType::uint8;
  ReduceOp op_ = ReduceOp::sum;
};

}  // namespace regroup::collective
