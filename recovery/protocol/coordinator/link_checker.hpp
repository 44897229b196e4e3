#pragma once

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "recovery/protocol/messages.hpp"

namespace regroup::protocol {

/// Two members that cannot reach each other, with the lower id first.
using Link = std::pair<MemberId, MemberId>;

/// Chooses members whose eviction leaves no link of `broken`. The choice is minimal if the links
/// form a forest or a complete bipartite graph, as those of a bad cable, card or switch do. Ties go
/// against the youngest member.
std::vector<MemberId> vertex_cover(std::set<Link> broken);

/// Finds broken links between members that can all still reach the coordinator. Part of the
/// Coordinator.
///
/// A stalled collective makes everyone wait for somebody, so a member's report that a peer is
/// unreachable proves little. A link counts as broken if a probe confirms it, or if the transport
/// keeps losing it in one step for a heartbeat timeout. Both ends of a broken link then probe every
/// participant, which tells a bad cable from a bad network card.
class LinkChecker {
 public:
  /// `from` has reported that it cannot reach `to`.
  void suspect(MemberId from, MemberId to) { suspected_[from].push_back(to); }

  /// The transport has lost the link. The link is broken if it was also lost in an earlier
  /// generation of the same step, more than `timeout` ago.
  void note_loss(MemberId from, MemberId to, Generation generation, std::int64_t step, Time now,
                 Duration timeout);

  /// The network as a whole is failing, so what has been found about single links proves nothing.
  void reset_after_outage();

  /// The reply is ignored unless `from` has been sent a request.
  void note_reply(MemberId from, const ProbeReply& reply);
  void forget(MemberId member);

  /// The requests to send now. There are none while a reply is outstanding.
  std::vector<std::pair<MemberId, ProbeRequest>> next_requests();
  bool has_all_replies() const noexcept { return asked_.empty(); }

  /// Ends the check, and returns the members to evict.
  std::vector<MemberId> conclude();

 private:
  std::map<MemberId, std::vector<MemberId>> suspected_;  ///< By the member that must probe them.
  std::set<MemberId> asked_;         ///< The members whose replies are outstanding.
  std::set<MemberId> asked_of_all_;  ///< The members that have been asked to probe everyone.
  std::set<Link> broken_;
  bool are_requests_stale_ = false;  ///< An outage has begun since they were sent.
  std::int64_t loss_step_ = -1;
  std::map<Link, std::pair<Generation, Time>> losses_;  ///< The first loss of each in `loss_step_`.
};

}  // namespace regroup::protocol
