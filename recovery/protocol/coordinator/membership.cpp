#include "recovery/protocol/coordinator/membership.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace regroup::protocol {

std::string Member::name() const {
  const auto number = static_cast<std::uint32_t>(id());
  return rank >= 0 ? fmt::format("rank {} (member {})", rank, number)
                   : fmt::format("member {}", number);
}

Member& Membership::add(Hello hello, std::optional<Rank> initial_member, Time now) {
  skip_ids(hello.policy.world_size);
  const MemberId id =
      initial_member ? initial_member_id(*initial_member) : static_cast<MemberId>(++last_id_);
  hello.peer.member = id;
  Member& member = members_[id] = Member{std::move(hello), now, initial_member.value_or(-1)};
  member.initial_rank = member.hello.rank ? member.hello.rank : member.hello.preferred_rank;
  count(member, +1);
  return member;
}

Member& Membership::restore(const Rejoin& rejoin, Time now) {
  const MemberId id = rejoin.hello.peer.member;
  skip_ids(static_cast<std::uint32_t>(id));
  spares_.insert(id);
  Member& member = members_[id] = Member{rejoin.hello, now};
  remember_states(member, rejoin.declaration.states);
  member.model_coords = rejoin.declaration.model_coords;
  member.initial_rank = rejoin.declaration.initial_rank;
  if (!member.initial_rank)
    member.initial_rank = rejoin.hello.rank ? rejoin.hello.rank : rejoin.hello.preferred_rank;
  return member;
}

void Membership::remove(MemberId id) {
  if (const auto node = members_.extract(id)) count(node.mapped(), -1);
  leaving_.erase(id);
}

Member* Membership::find(MemberId id) {
  const auto found = members_.find(id);
  return found == members_.end() ? nullptr : &found->second;
}

Member* Membership::holder_of(Rank rank) {
  for (auto& [id, member] : members_) {
    if (rank >= 0 && member.rank == rank) return &member;
  }
  return nullptr;
}

void Membership::count(const Member& member, int sign) {
  if (!member.participant) {
    if (sign < 0) spares_.erase(member.id());
    if (sign > 0 && member.rank < 0) spares_.insert(member.id());
    return;
  }
  participants_ += sign;
  if (member.report) reported_ += sign;
  if (member.has_finished()) finished_ += sign;
  if (member.saved) saved_ += sign;
}

void Membership::mark_saved(Member& member) {
  count(member, -1);
  member.saved = true;
  count(member, +1);
}

void Membership::adopt(const View& view) {
  for (auto& [id, member] : members_) member.rank = -1;
  for (int index = 0; index < view.participants(); ++index) {
    Member* member = find(view.peer(index).member);
    if (member == nullptr || member->has_finished() || view.peer(index).endpoint.empty()) continue;
    count(*member, -1);
    member->hello.peer.since = view.peer(index).since;
    member->rank = index < view.world() ? index : -1;
    member->participant = true;
    member->report.reset();
    member->stall = {};
    count(*member, +1);
  }
}

void Membership::file(Member& member, Report report) {
  count(member, -1);
  member.participant = member.participant && (report.progress || member.rank >= 0);
  if (report.leaving) mark_leaving(member);
  member.model_coords = report.declaration.model_coords;
  if (member.offered_at) member.build_time = member.last_heard - *member.offered_at;
  member.offered_at.reset();
  member.dump_requested_at.reset();
  member.report = std::move(report);
  count(member, +1);
}

void Membership::remember_states(Member& member, const std::vector<StateDeclaration>& states) {
  member.states.reset();
  std::erase_if(state_lists_, [](const auto& list) { return list.use_count() == 1; });
  const auto known =
      std::ranges::find_if(state_lists_, [&](const auto& list) { return *list == states; });
  member.states =
      known != state_lists_.end()
          ? *known
          : state_lists_.emplace_back(std::make_shared<std::vector<StateDeclaration>>(states));
}

std::optional<Duration> Membership::wait_for_whole_hosts(Duration least) const {
  struct Host {
    int workers = 0;
    int ready = 0;
    bool is_building = false;
    bool takes_part = false;
    int node_size = 0;
    Duration build_time{};
  };
  std::map<std::string_view, Host> hosts;
  for (const auto& [id, member] : members_) {
    Host& host = hosts[member.hello.peer.host];
    ++host.workers;
    host.ready += member.report ? 1 : 0;
    host.is_building = host.is_building || member.offered_at;
    host.takes_part = host.takes_part || member.participant;
    host.node_size = std::max(host.node_size, member.hello.node_size);
    host.build_time = std::max(host.build_time, member.build_time);
  }
  std::optional<Duration> longest;
  for (const auto& [name, host] : hosts) {
    if (host.takes_part || host.ready == 0) continue;
    if (!host.is_building && host.workers >= host.node_size) continue;
    longest = std::max(longest.value_or(least), host.build_time);
  }
  return longest;
}

void Membership::withdraw_report(Member& member) {
  count(member, -1);
  member.report.reset();
  count(member, +1);
}

const Member* Membership::leaver() const {
  for (const MemberId id : leaving_) {
    if (const Member& member = members_.at(id); member.rank >= 0) return &member;
  }
  return nullptr;
}

void Membership::mark_leaving(Member& member) {
  member.leaving = true;
  leaving_.insert(member.id());
}

std::vector<Survivor> Membership::survivors() const {
  std::vector<Survivor> all;
  all.reserve(members_.size());
  for (const auto& [id, member] : members_) {
    all.push_back({&member.hello.peer, member.rank, member.report ? &*member.report : nullptr,
                   member.model_coords, member.offered_at || member.participant, member.leaving,
                   member.initial_rank});
  }
  return all;
}

std::vector<StateDeclaration> Membership::states() const {
  std::vector<StateDeclaration> all;
  for (const auto& [model_coords, declaration] : standards_) {
    all.insert(all.end(), declaration.states.begin(), declaration.states.end());
  }
  return all;
}

std::optional<std::string> Membership::compare(const Declaration& declaration, bool participant) {
  if (participant && !shape_) shape_ = declaration.shape;
  if (shape_ && declaration.shape && shape_ != declaration.shape) {
    return difference(*declaration.shape, *shape_);
  }
  if (!declaration.complete) return std::nullopt;
  const ModelCoords model_coords = declaration.model_coords.value_or(ModelCoords{});
  if (participant) standards_.try_emplace(model_coords, declaration);
  const auto standard = standards_.find(model_coords);
  return standard == standards_.end() ? std::nullopt : difference(declaration, standard->second);
}

void Membership::record_failure(const Member& member, Generation generation) {
  const Hello& hello = member.hello;
  if (hello.expects_faults) return;
  std::set<Generation>& generations = failures_[{hello.peer.host, hello.device}];
  if (generations.size() < most_failures) generations.insert(generation);
}

void Membership::bar_device(const Member& member) {
  if (!member.hello.device.empty()) barred_.emplace(member.hello.peer.host, member.hello.device);
}

std::optional<std::string> Membership::objection(const Hello& hello) const {
  const auto others_remain = [&](bool same_host_counts) {
    return std::any_of(members_.begin(), members_.end(), [&](const auto& entry) {
      const Hello& other = entry.second.hello;
      return other.peer.host != hello.peer.host ||
             (same_host_counts && other.device != hello.device);
    });
  };
  if (barred_.contains({hello.peer.host, hello.device}) && others_remain(true)) {
    return fmt::format("device '{}' of host '{}' is broken", hello.device, hello.peer.host);
  }
  std::set<Generation> of_host;
  for (const auto& [where, generations] : failures_) {
    const auto& [host, device] = where;
    if (host != hello.peer.host) continue;
    const bool bad_device =
        barred_.contains(where) || (!device.empty() && generations.size() >= most_failures);
    if (bad_device && device == hello.device && others_remain(true)) {
      return fmt::format("device '{}' of host '{}' has failed {} times", device, host,
                         generations.size());
    }
    // A device that is kept out has answered for its failures: they do not count against its host.
    if (!bad_device) of_host.insert(generations.begin(), generations.end());
  }
  if (of_host.size() < most_failures || !others_remain(false)) return std::nullopt;
  return fmt::format("host '{}' has failed {} times", hello.peer.host, of_host.size());
}

}  // namespace regroup::protocol
