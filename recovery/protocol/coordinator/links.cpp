#include "recovery/protocol/coordinator/links.hpp"

#include <algorithm>

namespace regroup::protocol {

std::vector<MemberId> cover(std::set<Link> broken) {
  std::vector<MemberId> chosen;
  while (!broken.empty()) {
    std::map<MemberId, int> degrees;
    for (const auto& [a, b] : broken) {
      ++degrees[a];
      ++degrees[b];
    }
    // Some least cover has the far end of a member's only broken link. Failing that, be greedy.
    std::tuple<bool, int, MemberId> best;
    for (const auto& [a, b] : broken) {
      best = std::max({best, {degrees[b] == 1, degrees[a], a}, {degrees[a] == 1, degrees[b], b}});
    }
    const MemberId next = chosen.emplace_back(std::get<MemberId>(best));
    std::erase_if(broken, [&](Link link) { return link.first == next || link.second == next; });
  }
  return chosen;
}

void Links::strike(MemberId from, MemberId to, Generation generation, std::int64_t step, Time now,
                   Duration patience) {
  if (step > struck_step_) strikes_.clear();
  struck_step_ = step;
  const auto& [link, first] = *strikes_.try_emplace(std::minmax(from, to), generation, now).first;
  if (first.first != generation && now > first.second + patience) broken_.insert(link);
}

void Links::reset_after_outage() {
  strikes_.clear();
  for (const auto& [a, b] : std::exchange(broken_, {})) suspect(a, b);
  asked_of_all_.clear();
  is_void_ = !settled();
}

void Links::learn(MemberId from, const ProbeReply& findings) {
  if (asked_.erase(from) == 0) return;
  if (findings.was_slow) strikes_.clear();
  for (const MemberId to : findings.unreachable) {
    is_void_ ? suspect(from, to) : void(broken_.insert(std::minmax(from, to)));
  }
}

void Links::forget(MemberId member) {
  suspected_.erase(member);
  for (auto& [from, members] : suspected_) std::erase(members, member);
  std::erase_if(suspected_, [](const auto& entry) { return entry.second.empty(); });
  asked_.erase(member);
  std::erase_if(broken_, [&](Link link) { return link.first == member || link.second == member; });
}

std::vector<std::pair<MemberId, ProbeRequest>> Links::surveys() {
  std::vector<std::pair<MemberId, ProbeRequest>> due;
  if (!settled()) return due;
  is_void_ = false;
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
  for (const auto& [member, survey] : due) asked_.insert(member);
  return due;
}

std::vector<MemberId> Links::conclude() {
  asked_of_all_.clear();
  return cover(std::exchange(broken_, {}));
}

}  // namespace regroup::protocol
