#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "src/transport/fabric.hpp"
#include "src/transport/shm/slot_writer.hpp"
#include "src/transport/wire.hpp"

namespace regroup::transport {

/// Rounds among two or more members, within one generation. In each round every member publishes a
/// slice for each other, and later consumes that round of all the others. Peers on this machine
/// read their slice in this member's slot; the rest are sent theirs. Nothing blocks.
///
/// Members are numbered by their place in the channel. One thread at a time. Any function that
/// looks at peers may throw PeerError.
class Channel final : SlotPool::Borrower {
 public:
  /// What a round sends to a member on another machine.
  struct Slice {
    std::span<const std::byte> bytes;
    bool omitted = false;  ///< No message at all. That member must excuse() this one.
  };

  /// Member 0 has seen that `member` gave a round this label, which is not ours.
  struct MismatchNotice {
    int member = 0;
    Label label{};
  };

  /// `entries` are roster indices, this member's among them. Members that differ in `membership`
  /// refuse each other. Throws std::system_error if descriptors or memory run out.
  Channel(Fabric& fabric, const ChannelKey& key, std::span<const int> entries,
          std::uint32_t membership, Consumer& consumer);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  int size() const noexcept { return static_cast<int>(peers_.size()); }
  int self() const noexcept { return self_; }
  int entry(int member) const noexcept { return peers_[member].entry; }

  bool is_remote(int member) const noexcept { return peers_[member].inbox != nullptr; }

  /// The same on every member.
  bool all_local() const noexcept { return !any_remote_; }

  /// The most bytes that each may have if a slot holds `slices`. The same on every member.
  std::size_t chunk_bytes(std::size_t slices) const noexcept;

  /// Where in a slot a payload of that size starts. A small one shares the header's cache line.
  static constexpr std::size_t payload_offset(std::size_t bytes) noexcept {
    return bytes <= line_bytes - header_bytes ? header_bytes : line_bytes;
  }

  /// Whether the next round may be published.
  bool writable();

  /// The slot of a round that is writable(), of which the first `bytes` will be used. At most once
  /// a round.
  std::byte* stage(std::size_t bytes);
  std::size_t slot_bytes() const noexcept { return line_bytes + capacity_; }

  /// Copies into that slot.
  void write(std::byte* to, std::span<const std::byte> bytes) noexcept;

  /// `slices` has an element for each member, and its bytes are not read after the call.
  void post(const Label& label, std::span<const Slice> slices);

  // The rest is about the next round to be consumed.

  /// Expects nothing in it from `member`, which is on another machine.
  void skip(int member) noexcept { peers_[member].skipped = true; }
  bool is_skipped(int member) const noexcept { return peers_[member].skipped; }

  /// Whether it is here, from one member or from all who are not excused.
  bool arrived(int member) const noexcept { return has_posted(peers_[member]); }
  bool arrived();

  /// Once it has arrived. `offset` is that of this member's slice in the peer's slot. A payload
  /// from another machine is not aligned.
  const Label& label(int member) const noexcept;
  const std::byte* payload(int member, std::size_t offset) const noexcept;

  /// Has done with the message of a `member` on another machine, and excuses it.
  void consume(int member);

  /// This member must have published its own. If this throws, the payloads were garbage.
  void consume();

  /// For member 0, to tell a member on another machine of a label that it may never be sent.
  void send_mismatch_notice(int member, const MismatchNotice& mismatch_notice);
  std::optional<MismatchNotice> mismatch_notice() const noexcept;

  /// Whether all that was published has left this member.
  bool flushed() const;

  /// Roster indices of the peers that hold this member up.
  std::vector<int> awaited() const;

 private:
  static constexpr std::size_t line_bytes = 64;
  static constexpr std::size_t header_bytes = 32;

  struct Header;

  struct Peer {
    int entry = 0;
    Fabric::Route route;
    Mapping outbox;                  // A neighbour's, once attached,
    std::uint32_t pool_version = 0;  // and that of its listing.
    Inbox* inbox = nullptr;          // For any other peer.
    bool skipped = false;
  };

  bool has_been_read(std::uint32_t round) const noexcept override;
  Envelope envelope(std::uint32_t round, const Label& label) const noexcept;
  std::size_t outbox_bytes() const noexcept { return line_bytes + slot_count * slot_bytes(); }
  std::size_t slot_offset(std::uint32_t round) const noexcept;
  const Header& header(const Peer& peer) const noexcept;
  bool has_posted(const Peer& peer) const noexcept;
  Network::Link& link(int member);
  bool attach();
  bool attach(Peer& peer);
  void wake_local_peers();
  void check_sends() const;

  Fabric& fabric_;
  const ChannelKey key_;
  const std::uint32_t membership_;
  std::vector<Peer> peers_;
  int self_ = 0;
  bool any_remote_ = false;
  bool attached_ = false;
  bool awaits_round_ = false;           // arrived() has said no.
  std::size_t capacity_ = 0;            // Of a slot, without its header.
  std::optional<SharedRegion> outbox_;  // If some peer is on this machine,
  Mapping unshared_;                    // and if none is, once the pool has run out.
  std::uint32_t pool_slot_ = 0;         // Of the round that is being written, as in its header.
  std::shared_ptr<Backlog> backlog_;    // If some peer is on another.
  std::vector<Network::SendDescriptor> descriptors_;
  SlotWriter writer_;
  std::uint32_t posted_ = 0;  // These two wrap around.
  std::uint32_t consumed_ = 0;
};

}  // namespace regroup::transport
