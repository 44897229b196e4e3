#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "regroup/types.hpp"
#include "src/base/network_interface.hpp"
#include "src/transport/wire.hpp"

namespace regroup::transport {

/// The header of every message between machines.
struct Envelope {
  std::uint64_t job = 0;
  Generation generation = 0;
  ChannelKey key;
  std::int32_t sender = -1;  ///< A roster index; -1 in a message that only opens a connection.
  std::uint32_t membership = 0;
  std::uint32_t round = 0;
  /// Unless this is negative, the message is not a round but a Channel::MismatchNotice, and `label`
  /// is the label of the member with this index in the channel.
  std::int32_t mismatched_member = -1;
  Label label{};
};

/// Is told of a message while the message still lies in the network's own buffer. If it uses and
/// releases the message there and then, the network saves a copy.
class Consumer {
 public:
  /// A payload has arrived in the Inbox whose `member` this is. Called from Network::progress().
  virtual void read(int member) noexcept = 0;

 protected:
  ~Consumer() = default;
};

/// The rounds that one peer has sent on one channel, and that this member has not consumed.
struct Inbox {
  struct Message {
    bool present = false;
    Envelope envelope;
    const std::byte* payload = nullptr;  ///< Not aligned.
    std::size_t bytes = 0;
    std::vector<std::byte> buffer;  ///< Holds the payload, except during Consumer::read().
  };

  Message& operator[](std::uint32_t round) noexcept { return slots[round % inbox_rounds]; }

  std::array<Message, inbox_rounds> slots;
  std::optional<Envelope> mismatch_notice;
  Consumer* consumer = nullptr;
  int member = 0;  ///< The peer's index in the channel, for Consumer::read().
};

/// Counts the sends of one channel that could not leave at once, by round. Each of those sends
/// holds a reference, because it may outlive the channel.
struct Backlog {
  int& of(std::uint32_t round) noexcept { return sends[round % window]; }

  std::array<int, window> sends{};
  bool failed = false;
};

/// Sends messages between machines. UCX is the only implementation. No call waits for a peer. One
/// thread at a time.
class Network {
 public:
  /// A connection to one member.
  struct Link {
    std::string failure;  ///< What went wrong. Empty while the link works.
    int sends_under_way = 0;
  };

  struct SendDescriptor {
    Link* link = nullptr;
    std::span<const std::byte> payload;
  };

  /// Loads and starts UCX. Throws std::runtime_error, with the cause.
  static std::unique_ptr<Network> start_ucx(std::uint64_t job, const NetworkInterface& interface);

  virtual ~Network() = default;

  /// The bytes that a peer passes to connect() to reach this member.
  virtual std::string address() const = 0;

  /// Starts a generation whose `members`, sorted, are given. Drops messages of earlier generations,
  /// now and from now on. Closes the links that have failed, and those that still have sends under
  /// way to former members. No Link or Inbox may be in use.
  virtual void begin(Generation generation, std::span<const MemberId> members) = 0;

  /// The link to `member`, valid until begin(). If connecting fails, Link::failure says so later.
  virtual Link& connect(MemberId member, std::string_view address) = 0;

  /// Sets the connection to `member` up before it is needed, since that is slow.
  virtual void warm_up(MemberId member, std::string_view address) = 0;

  /// Sends without a copy, so `payload` must stay unchanged for as long as `backlog` lives.
  virtual void send(Link& link, const Envelope& envelope, std::span<const std::byte> payload,
                    const std::shared_ptr<Backlog>& backlog) = 0;

  /// Sends each descriptor's payload to its link. The payloads are read only during the call:
  /// whatever cannot leave at once is copied.
  virtual void hand_over(const Envelope& envelope, std::span<const SendDescriptor> descriptors,
                         const std::shared_ptr<Backlog>& backlog) = 0;

  /// The inbox of a channel and a sender in this generation, which may already hold messages. Valid
  /// until begin().
  virtual Inbox& inbox(const ChannelKey& key, int sender) = 0;
  virtual void release(Inbox::Message& message) = 0;

  /// Sends and receives what it can, and calls consumers. Returns whether anything happened.
  virtual bool progress() = 0;

  /// Returns the members whose links have failed since the last call, and so may have lost messages
  /// of this generation, each with the failure. It also reconnects any link whose set-up has
  /// stalled, so call it at least once a second while waiting for a peer.
  virtual std::vector<std::pair<MemberId, std::string>> check_links() = 0;

  /// Prepares for a sleep. If it returns true, progress() has nothing to do until event_fd() is
  /// readable.
  virtual bool arm() = 0;
  virtual int event_fd() const = 0;

  /// How many messages were malformed, or of another job or an earlier generation.
  virtual std::uint64_t dropped() const = 0;

  /// How many bytes of payload have been sent in all.
  virtual std::uint64_t sent_bytes() const = 0;
};

}  // namespace regroup::transport
