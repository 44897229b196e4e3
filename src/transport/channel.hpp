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

/// Carries rounds of messages among two or more members, within one generation.
///
/// In each round every member posts a slice of bytes for each other member, and later consumes that
/// round from all the others. A member writes its round into a slot: one of a few in its outbox for
/// this channel, or one from its SlotPool. Local peers read their slices straight from that slot,
/// in shared memory. Peers on other machines are sent theirs.
///
/// A `member` argument is an index into the channel's `entries`. No call blocks. One thread at a
/// time. Any function that looks at peers may throw PeerError.
class Channel final : SlotPool::Borrower {
 public:
  /// What a round sends to a member on another machine.
  struct Slice {
    std::span<const std::byte> bytes;
    bool omitted = false;  ///< Send no message at all. That member must skip() this one.
  };

  /// Sent by member 0 to say that `member` gave a round this `label`, which differs from the label
  /// of the notice's receiver.
  struct MismatchNotice {
    int member = 0;
    Label label{};
  };

  /// `entries` are the members' roster indices, including this member's. `membership` is a hash of
  /// the group's ranks; a peer with another value causes a PeerError. `consumer` is told of
  /// messages from the network. Throws std::system_error if descriptors or memory run out.
  Channel(Fabric& fabric, const ChannelKey& key, std::span<const int> entries,
          std::uint32_t membership, Consumer& consumer);
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  int size() const noexcept { return static_cast<int>(peers_.size()); }
  int self() const noexcept { return self_; }
  int entry(int member) const noexcept { return peers_[member].entry; }

  bool is_remote(int member) const noexcept { return peers_[member].inbox != nullptr; }

  /// Whether all members share memory. Every member gets the same answer.
  bool all_local() const noexcept { return !any_remote_; }

  /// The largest chunk size at which `slices` chunks fit in a slot. Every member gets the same.
  std::size_t chunk_bytes(std::size_t slices) const noexcept;

  /// Where in a slot a payload of `bytes` starts. A small payload shares the header's cache line.
  static constexpr std::size_t payload_offset(std::size_t bytes) noexcept {
    return bytes <= line_bytes - header_bytes ? header_bytes : line_bytes;
  }

  /// Whether the next round may be posted.
  bool writable();

  /// Returns the slot for the next round, of which the caller will use the first `bytes`. Call it
  /// at most once a round, after writable() has returned true.
  std::byte* stage(std::size_t bytes);
  std::size_t slot_bytes() const noexcept { return line_bytes + capacity_; }

  /// Copies `bytes` into the staged slot, with the kind of store that is fastest at present.
  void write(std::byte* to, std::span<const std::byte> bytes) noexcept;

  /// Posts the next round. `slices` has an element for each member, but only those of members on
  /// other machines are used. Their bytes are not read after the call.
  void post(const Label& label, std::span<const Slice> slices);

  // The functions from here to mismatch_notice() concern the next round to be consumed.

  /// Expects no message in this round from `member`, which is on another machine.
  void skip(int member) noexcept { peers_[member].skipped = true; }
  bool is_skipped(int member) const noexcept { return peers_[member].skipped; }

  /// Whether the round has arrived from one member, or from all that are not skipped.
  bool arrived(int member) const noexcept { return has_posted(peers_[member]); }
  bool arrived();

  /// What `member` has posted; its round must have arrived. `offset` is where this member's slice
  /// lies in the peer's slot. It is ignored for a peer on another machine, whose payload is not
  /// aligned.
  const Label& label(int member) const noexcept;
  const std::byte* payload(int member, std::size_t offset) const noexcept;

  /// Releases the message from `member`, which is on another machine, and skips that member for the
  /// rest of the round.
  void consume(int member);

  /// Releases the round, which this member must also have posted. If it throws, a peer has reused
  /// its slot for a later generation, and the payloads that were read are garbage.
  void consume();

  /// Only member 0 sends a notice, to a member on another machine that may never get the differing
  /// round itself. That member finds the notice with mismatch_notice().
  void send_mismatch_notice(int member, const MismatchNotice& mismatch_notice);
  std::optional<MismatchNotice> mismatch_notice() const noexcept;

  /// Whether every posted message has left this member.
  bool flushed() const;

  /// The roster indices of the peers that this member is waiting for: those whose round is missing
  /// or, if there are none, those that are not reading what it sends.
  std::vector<int> awaited() const;

 private:
  static constexpr std::size_t line_bytes = 64;
  static constexpr std::size_t header_bytes = 32;

  struct Header;

  struct Peer {
    int entry = 0;
    Fabric::Route route;
    Mapping outbox;                  // A local peer's outbox, once attach() has mapped it.
    std::uint32_t pool_version = 0;  // From that peer's OutboxEntry.
    Inbox* inbox = nullptr;          // Set if the peer is on another machine.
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
  bool attached_ = false;               // Every local peer's outbox is mapped.
  bool awaits_round_ = false;           // The last arrived() returned false.
  std::size_t capacity_ = 0;            // Of a slot, without its header.
  std::optional<SharedRegion> outbox_;  // Exists if some peer is on this machine.
  Mapping unshared_;                    // Replaces `outbox_` otherwise, if stage() needs it.
  std::uint32_t pool_slot_ = 0;         // Header::pool_slot for the staged round.
  std::shared_ptr<Backlog> backlog_;    // Exists if some peer is on another machine.
  std::vector<Network::SendDescriptor> descriptors_;
  SlotWriter writer_;
  std::uint32_t posted_ = 0;  // Rounds so far. These two wrap around.
  std::uint32_t consumed_ = 0;
};

}  // namespace regroup::transport
