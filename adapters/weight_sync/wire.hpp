#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>

#include "adapters/weight_sync/catalog.hpp"
#include "src/base/codec.hpp"
#include "src/base/shared_region.hpp"

// The messages between a receiver and a sender. src/base/codec.hpp describes their encoding.
//
// Buckets do not travel in these messages. On one machine the receiver maps the sender's snapshot.
// Otherwise it sends a request over UCX, which has the label {stamp} and lists bucket ids. The
// sender answers with one UCX message for each bucket, in the request's round and the rounds after
// it, with the label {whether the bucket was found, its checksum}. Every UCX message carries the
// peer id that its recipient gave in its Handshake.
namespace regroup::sync {

inline constexpr std::uint32_t most_in_a_request = 4;

using codec::Malformed;

/// The first message, from either side.
struct Handshake {
  /// Random, and fixed for the life of a receiver. 0 from a sender.
  std::uint64_t receiver_id = 0;
  int peer_id = 0;      ///< The id by which this side knows the other side on the UCX network.
  std::string network;  ///< From Network::address(). Empty if this side has not started UCX.
  Duration timeout{};   ///< A receiver's timeout, within which it sends several pings.
};

/// Announces the sender's last version. It is sent after each publish(), and in reply to a Ping.
struct Notice {
  std::int64_t stamp = 0;  ///< Grows with each publication. 0 if there has been none.
  std::int64_t run = 0;    ///< The first stamp of this training job.
  std::int64_t version = 0;
  /// A positive hash of the version's number and contents. It does not depend on the senders.
  std::int64_t identity = 0;
  std::uint64_t catalog = 0;  ///< The checksum of the catalog's text.
};

struct Ping {};
struct AskCatalog {};

struct CatalogText {
  std::string text;
};

/// Asks the sender to keep the snapshot with that stamp until a Release with the same `hold_id`.
struct Hold {
  std::uint64_t hold_id = 0;
  std::int64_t stamp = 0;
};

struct HoldReply {
  std::uint64_t hold_id = 0;
  FdHandle region;
  std::uint64_t bytes = 0;  ///< 0 if the snapshot is gone.
};

struct Release {
  std::uint64_t hold_id = 0;
};

/// The receiver's weights now hold the version with this identity.
struct Switched {
  std::int64_t identity = 0;
};

/// Why a receiver can take no version, for the trainer's log.
struct Complaint {
  std::string text;
};

/// The receiver is ending normally, so await_receivers() goes on counting its last switch.
struct Goodbye {};

/// Names a sender that has a later version. A training rank sends it to a member that listens at a
/// public address but no longer has a rank, and that member passes it on to its receivers.
struct Referral {
  std::int64_t stamp = 0;
  std::string endpoint;
};

using Message = std::variant<Handshake, Notice, Ping, AskCatalog, CatalogText, Hold, HoldReply,
                             Release, Switched, Complaint, Goodbye, Referral>;

std::string encode(const Message& message);
std::string encode(const Inventory& inventory);
std::string encode(const TensorCatalog& catalog);

/// These throw Malformed for anything that a healthy peer of this release would not send.
Message decode_message(std::string_view text);
Inventory decode_inventory(std::string_view text);
TensorCatalog decode_catalog(std::string_view text);

}  // namespace regroup::sync
