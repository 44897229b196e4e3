#pragma once

#include <map>
#include <set>
#include <utility>
#include <vector>

#include "recovery/protocol/messages.hpp"

namespace regroup::protocol {

/// Two members that cannot reach each other, the lower id first.
using Link = std::pair<MemberId, MemberId>;

/// Members without whom no link of `broken` is left. They are the fewest if the links form a forest
/// or join two sets in full, as those of a bad cable, card or switch do. Of equals, the youngest.
std::vector<MemberId> cover(std::set<Link> broken);

/// Finds the broken links between members that the coordinator can all hear.
///
/// A stalled collective makes everyone wait for somebody, so a complaint proves little. A link is
/// broken if a ProbeRequest confirms it, or if the transport keeps losing it in one step for a
/// heartbeat timeout. Both ends of a broken link then survey everyone, which tells a bad cable from
/// a bad card.
class Links {
 public:
  void suspect(MemberId from, MemberId to) { suspected_[from].push_back(to); }

  /// The transport has lost the link. It is broken if that has gone on for `patience`.
  void strike(MemberId from, MemberId to, Generation generation, std::int64_t step, Time now,
              Duration patience);

  /// The network itself is failing, so what has been found of single links proves nothing.
  void reset_after_outage();

  /// Ignored unless `from` has been sent a survey.
  void learn(MemberId from, const ProbeReply& findings);
  void forget(MemberId member);

  /// The surveys to send now.
  std::vector<std::pair<MemberId, ProbeRequest>> surveys();
  bool settled() const noexcept { return asked_.empty(); }

  /// Whom to evict. Ends the inquiry.
  std::vector<MemberId> conclude();

 private:
  std::map<MemberId, std::vector<MemberId>> suspected_;
  std::set<MemberId> asked_;
  std::set<MemberId> asked_of_all_;
  std::set<Link> broken_;
  bool is_void_ = false;  ///< The surveys under way are.
  std::int64_t struck_step_ = -1;
  std::map<Link, std::pair<Generation, Time>> strikes_;  ///< The first in that step.
};

}  // namespace regroup::protocol
