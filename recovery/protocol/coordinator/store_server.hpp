#pragma once

#include <set>
#include <utility>

#include "recovery/protocol/coordinator/effects.hpp"
#include "recovery/protocol/coordinator/membership.hpp"

namespace regroup::protocol {

/// Serves the job's key-value store, and keeps replicas of it on a few members, on different hosts
/// where there are several. So a successor can go on with it, and a write costs a constant number
/// of messages however large the job is.
class StoreServer {
 public:
  static constexpr std::size_t wanted_replicas = 3;

  StoreServer(const Membership& members, Effects& out) : members_(members), out_(out) {}

  /// For a successor: adopts `replica` if it is the newest so far.
  void restore(const Store& replica) {
    if (replica.revision > store_.revision) store_ = replica;
  }

  /// A write goes to the replicas before the caller sends the reply.
  StoreReply serve(MemberId from, const StoreRequest& request);

  /// Sends the whole store to further members, if holders have left or hosts have joined.
  void place_replicas();

 private:
  const Membership& members_;
  Effects& out_;
  Store store_;
  std::set<MemberId> holders_;
  /// The number of members and the last id when the replicas were placed. Any join or exit changes
  /// one of the two.
  std::pair<std::size_t, std::uint32_t> placed_for_;
};

}  // namespace regroup::protocol
