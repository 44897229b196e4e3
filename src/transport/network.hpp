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

/// Goes before every message between machines.
struct Envelope {
  std::uint64_t job = 0;
  Generation generation = 0;
  ChannelKey key;
  std::int32_t sender = -1;  ///< A roster index; -1 in a message that only opens a connection.
  std::uint32_t membership = 0;
  std::uint32_t round = 0;
  /// Unless negative, the message is no round but an objection to one, and `label` is that of the
  /// member with this place in the channel.
  std::int32_t mismatched_member = -1;
  Label label{};
};

/// Can use a message while it still lies in the network's own buffer, which saves a copy.
class Consumer {
 public:
  /// A payload has arrived from the member with this place in the channel.
  virtual void read(int member) noexcept = 0;

 protected:
  ~Consumer() = default;
};

/// The rounds that one peer has sent on one channel, and that we have not consumed.
struct Inbox {
  struct Message {
    bool present = false;
    Envelope envelope;
    const std::byte* payload = nullptr;  ///< Not aligned.
    std::size_t bytes = 0;
    std::vector<std::byte> buffer;  ///< Holds the payload, unless the consumer has it on loan.
  };

  Message& operator[](std::uint32_t round) noexcept { return slots[round % inbox_rounds]; }

  std::array<Message, inbox_rounds> slots;
  std::optional<Envelope> mismatch_notice;
  Consumer* consumer = nullptr;
  int member = 0;  ///< The peer's place in the channel.
};

/// The sends of one channel that could not leave at once. They share it, as they may outlive it.
struct Backlog {
  int& of(std::uint32_t round) noexcept { return sends[round % window]; }

  std::array<int, window> sends{};
  bool failed = false;
};

/// Messages between machines. One thread at a time.
class Network {
 public:
  /// A connection to one member.
  struct Link {
    std::string failure;  ///< Empty while it works.
    int sends_under_way = 0;
  };

  struct SendDescriptor {
    Link* link = nullptr;
    std::span<const std::byte> payload;
  };

  /// Loads and starts UCX. Throws std::runtime_error, with the cause.
  static std::unique_ptr<Network> start_ucx(std::uint64_t job, const NetworkInterface& interface);

  virtual ~Network() = default;

  /// Bytes for a peer's connect().
  virtual std::string address() const = 0;

  /// Drops earlier generations' messages, now and from now on. Closes links that have failed, and
  /// those with sends under way to former members: `members` is sorted. No Link or Inbox may be in
  /// use.
  virtual void begin(Generation generation, std::span<const MemberId> members) = 0;

  /// The link to `member`, valid until begin(). Never waits: what goes wrong shows in the link.
  virtual Link& connect(MemberId member, std::string_view address) = 0;

  /// Makes the first contact with `member`, which is slow, ahead of need.
  virtual void warm_up(MemberId member, std::string_view address) = 0;

  /// `payload` must stay as it is for as long as `backlog` lives.
  virtual void send(Link& link, const Envelope& envelope, std::span<const std::byte> payload,
                    const std::shared_ptr<Backlog>& backlog) = 0;

  /// Reads the payloads only during the call: what cannot leave at once is copied.
  virtual void hand_over(const Envelope& envelope, std::span<const SendDescriptor> descriptors,
                         const std::shared_ptr<Backlog>& backlog) = 0;

  /// Valid until begin(). It may already hold messages.
  virtual Inbox& inbox(const ChannelKey& key, int sender) = 0;
  virtual void release(Inbox::Message& message) = 0;

  /// Sends and receives what it can, and calls consumers. Returns whether anything happened.
  virtual bool progress() = 0;

  /// Call it at least once a second while something is awaited. It makes a connection anew whose
  /// set-up has stalled. Returns the members whose links have failed since the last call, and may
  /// have taken messages of this generation with them.
  virtual std::vector<std::pair<MemberId, std::string>> check_links() = 0;

  /// Returns true if progress() has nothing to do until event_fd() is readable.
  virtual bool arm() = 0;
  virtual int event_fd() const = 0;

  /// Messages that were of another job or an earlier generation, or malformed.
  virtual std::uint64_t dropped() const = 0;

  /// Of payload, since the start.
  virtual std::uint64_t sent_bytes() const = 0;
};

}  // namespace regroup::transport
