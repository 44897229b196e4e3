#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "regroup/job.hpp"

namespace regroup::protocol {

/// One call of Job::store(). The answer is a StoreReply.
struct StoreRequest {
  StoreOp op = StoreOp::get;
  std::string key;
  std::string value = {};
  std::string expected = {};
  /// Counts the member's requests from 1. A request that is sent again after a failover has the
  /// same number, and so is applied only once. A launcher's requests have 0.
  std::uint64_t number = 0;

  bool writes() const noexcept { return op != StoreOp::get && op != StoreOp::list; }
};

struct StoreReply {
  std::optional<std::string> value;
  std::string error = {};  ///< Why the request was refused, if it was.
};

/// A write that the coordinator has applied, and that a member with a replica must apply too.
struct StoreWrite {
  MemberId member = MemberId::none;
  StoreRequest request;
};

/// The job's key-value store, as a deterministic state machine. The coordinator holds it, and a few
/// members hold replicas. As a message, it replaces the recipient's replica.
struct Store {
  static constexpr std::size_t max_key_bytes = std::size_t{4} << 10;
  static constexpr std::size_t max_bytes = std::size_t{16} << 20;

  struct LastWrite {
    std::uint64_t number = 0;
    /// What an `add` gave. A repeat of any other write is answered with the key's present value.
    std::optional<std::string> sum;
  };

  std::uint64_t revision = 0;  ///< Rises with each write. A successor takes the highest.
  std::uint64_t bytes = 0;     ///< Of all keys and values.
  std::map<std::string, std::string> entries;
  std::map<MemberId, LastWrite> last_writes;

  StoreReply apply(MemberId from, const StoreRequest& request);
};

}  // namespace regroup::protocol
