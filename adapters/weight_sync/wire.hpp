#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>

#include "adapters/weight_sync/catalog.hpp"
#include "recovery/control/wire.hpp"
#include "src/base/shared_region.hpp"

// What a receiver and a sender say to each other, as JSON: [version, type, fields].
//
// Buckets go apart from this: through shared memory, or else as one network message each. A request
// there has the label {stamp} and lists bucket ids. The answers take its round and those after it,
// and have the label {whether it was found, checksum}. Each carries the lane that its addressee has
// named.
namespace regroup::sync {

inline constexpr std::uint32_t most_in_a_request = 4;

using wire::Malformed;

/// The first message, from either side.
struct Hello {
  std::uint64_t name = 0;    ///< Random, and the same for the life of a receiver.
  int lane = 0;              ///< What this side calls the other.
  std::string network;       ///< From Network::address(); empty if it has none.
  std::int64_t timeout = 0;  ///< A receiver's, in nanoseconds. It pings several times in one.
};

/// The sender's last version. It comes with each publication, and in answer to a Ping.
struct Notice {
  std::int64_t stamp = 0;  ///< Grows with each publication. 0 if there has been none.
  std::int64_t run = 0;    ///< The first stamp of this training job.
  std::int64_t version = 0;
  std::int64_t identity = 0;  ///< Positive. Equal if number and contents are, whoever holds them.
  std::uint64_t catalog = 0;  ///< The checksum of its text.
};

struct Ping {};
struct AskCatalog {};

struct CatalogText {
  std::string text;
};

/// Asks the sender not to overwrite a snapshot until the Release with the same ticket.
struct Hold {
  std::uint64_t ticket = 0;
  std::int64_t stamp = 0;
};

struct Grant {
  std::uint64_t ticket = 0;
  FdHandle region;
  std::uint64_t bytes = 0;  ///< 0 if the snapshot is gone.
};

struct Release {
  std::uint64_t ticket = 0;
};

struct Switched {
  std::int64_t identity = 0;
};

/// Why a receiver can take no version, for the trainer's log.
struct Complaint {
  std::string text;
};

/// A receiver ends in good order, so its last switch goes on counting.
struct Goodbye {};

/// Says where a later version is. A training rank sends it to a member that has a public address
/// but no rank any more, and that member to its receivers.
struct Referral {
  std::int64_t stamp = 0;
  std::string endpoint;
};

using Message = std::variant<Hello, Notice, Ping, AskCatalog, CatalogText, Hold, Grant, Release,
                             Switched, Complaint, Goodbye, Referral>;

std::string encode(Message message);
std::string encode(Manifest manifest);
std::string encode(Catalog catalog);

/// Throw Malformed for anything that a healthy peer of this version would not send.
Message decode_message(std::string_view text);
Manifest decode_manifest(std::string_view text);
Catalog decode_catalog(std::string_view text);

}  // namespace regroup::sync
