#include "recovery/protocol/coordinator/link_checker.hpp"

#include <algorithm>

namespace regroup::protocol {

std::vector<MemberId> vertex_cover(std::set<Link> broken) {
  std::vector<MemberId> chosen;
  while (!broken.empty()) {
    std::map<MemberId, int> degrees;
    for (const auto& [a, b] : broken) {
      ++degrees[a];
      ++degrees[b];
    }
    // If a member has only one broken link, some minimum cover contains the other end of that link,
    // so take that end. If there is no such member, take the one with the most broken links.
    std::tuple<bool, int, MemberId> best;
    for (const auto& [a, b] : broken) {
      best = std::max({best, {degrees[b] == 1, degrees[a], a}, {degrees[a] == 1, degrees[b], b}});
    }
    const MemberId next = chosen.emplace_back(std::get<MemberId>(best));
    std::erase_if(broken, [&](Link link) { return link.first == next || link.second == next; });
  }
  return chosen;
}

void LinkChecker::note_loss(MemberId from, MemberId to, Generation generation, std::int64_t step,
                            Time now, Duration timeout) {
  if (step > loss_step_) losses_.clear();
  loss_step_ = step;
  const auto& [link, first] = *losses_.try_emplace(std::minmax(from, to), generation, now).first;
  if (first.first != generation && now > first.second + timeout) broken_.insert(link);
}

void LinkChecker::reset_after_outage() {
  losses_.clear();
  for (const auto& [a, b] : std::exchange(broken_, {})) suspect(a, b);
  asked_of_all_.clear();
  are_requests_stale_ = !has_all_replies();
}

void LinkChecker::note_reply(MemberId from, const ProbeReply& reply) {
  if (asked_.erase(from) == 0) return;
  if (reply.was_slow) losses_.clear();
  for (const MemberId to : reply.unreachable) {
    are_requests_stale_ ? suspect(from, to) : void(broken_.insert(std::minmax(from, to)));
  }
}

void LinkChecker::forget(MemberId member) {
  suspected_.erase(member);
  for (auto& [from, members] : suspected_) std::erase(members, member);
  std::erase_if(suspected_, [](const auto& entry) { return entry.second.empty(); });
  asked_.erase(member);
  std::erase_if(broken_, [&](Link link) { return link.first == member || link.second == member; });
}

std::vector<std::pair<MemberId, ProbeRequest>> LinkChecker::next_requests() {
  std::vector<std::pair<MemberId, ProbeRequest>> due;
  if (!has_all_replies()) return due;
  are_requests_stale_ = false;
  for (auto& [from, members] : std::exchange(suspected_, {})) {
    due.emplace_back(from, ProbeRequest{std::move(members)});
  }
  if (due.empty()) {
    for (const auto& [a, b] : broken_) {
      for (const MemberId end : {a, b}) {
        if (asked_of_all_.insert(end).second) due.emplace_back(end, ProbeRequest{});
      }
    }
  }
  for (const auto& [member, request] : due) asked_.insert(member);
  return due;
}

std::vector<MemberId> LinkChecker::conclude() {
  asked_of_all_.clear();
  return vertex_cover(std::exchange(broken_, {}));
}

}  // namespace regroup::protocol
