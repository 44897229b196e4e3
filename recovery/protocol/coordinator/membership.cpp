#include "recovery/protocol/coordinator/membership.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace regroup::protocol {

std::vector<StateDeclaration> all_states(const std::map<ModelCoords, Declaration>& declarations) {
  std::vector<StateDeclaration> all;
  for (const auto& [model_coords, declaration] : declarations) {
    all.insert(all.end(), declaration.states.begin(), declaration.states.end());
  }
  return all;
}

std::string Member::name() const {
  return rank >= 0 ? fmt::format("rank {} (member {})", rank, number_of(id()))
                   : fmt::format("member {}", number_of(id()));
}

Member& Membership::add(Hello hello, std::optional<Rank> initial_rank, Time now) {
  skip_ids(hello.policy.world_size);
  const MemberId id =
      initial_rank ? initial_member_id(*initial_rank) : static_cast<MemberId>(++last_id_);
  hello.peer.member = id;
  Member& member = members_[id] = Member{std::move(hello), now, initial_rank.value_or(-1)};
  member.initial_rank = member.hello.rank ? member.hello.rank : member.hello.preferred_rank;
  count(member, +1);
  return member;
}

Member& Membership::restore(const Rejoin& rejoin, Time now) {
  const MemberId id = rejoin.hello.peer.member;
  skip_ids(number_of(id));
  spares_.insert(id);
  Member& member = members_[id] = Member{rejoin.hello, now};
  remember_states(member, rejoin.declaration.states);
  member.model_coords = rejoin.declaration.model_coords;
  member.initial_rank = rejoin.hello.rank ? rejoin.hello.rank : rejoin.hello.preferred_rank;
  if (rejoin.declaration.initial_rank) member.initial_rank = rejoin.declaration.initial_rank;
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

Fault Membership::fault_of(MemberId id, Cause cause, std::string evidence) const {
  return {cause, view_.generation, id, contains(id) ? at(id).rank : -1, std::move(evidence)};
}

void Membership::keep_other_participants(const Member& sender, std::vector<MemberId>& ids) const {
  std::erase_if(
      ids, [&](MemberId id) { return id == sender.id() || !contains(id) || !at(id).participant; });
}

void Membership::count(const Member& member, int sign) {
  has_had_launchers_ = has_had_launchers_ || member.hello.has_launcher;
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

View Membership::adopt(View view) {
  for (auto& [id, member] : members_) member.rank = -1;
  for (int index = 0; index < view.participants(); ++index) {
    Member* member = find(view.peer(index).member);
    if (member == nullptr || member->has_finished() || view.peer(index).endpoint.empty()) continue;
    count(*member, -1);
    member->hello.peer.since = view.peer(index).since;
    member->rank = view.rank_at(index);
    member->participant = true;
    member->report.reset();
    member->stall = {};
    count(*member, +1);
  }
  return std::exchange(view_, std::move(view));
}

PeerList Membership::peer_list() const {
  PeerList list{succession(view_)};
  std::erase_if(list.peers, [&](const Peer& peer) { return !contains(peer.member); });
  return list;
}

bool Membership::note_heartbeat(Member& member, Heartbeat& heartbeat) {
  const Time now = member.last_heard;
  member.step = heartbeat.step;
  member.asks_to_leave = heartbeat.leaving;
  member.is_stuck = heartbeat.is_stuck;
  uses_devices_ = uses_devices_ || heartbeat.uses_device;
  if (member.saved_bytes != heartbeat.saved_bytes) member.wrote_at = now;
  member.saved_bytes = heartbeat.saved_bytes;
  member.checkpoint_step = heartbeat.checkpoint_step;
  member.long_phase = std::move(heartbeat.long_phase);
  member.extended_deadline = now + heartbeat.extension;
  if (!member.participant || member.report || heartbeat.generation != view_.generation)
    return false;
  member.stall = std::move(heartbeat.stall);
  member.stall_received = now;
  return true;
}

void Membership::store_report(Member& member, Report report) {
  count(member, -1);
  member.participant = member.participant && (report.progress || member.rank >= 0);
  if (report.leaving) mark_leaving(member);
  member.model_coords = report.declaration.model_coords;
  if (member.offered_at) member.build_time = member.last_heard - *member.offered_at;
  member.offered_at.reset();
  member.dump_requested_at.reset();
  if (report.progress) member.step = report.progress->committed.step;
  member.stall = std::move(report.stall);
  member.stall_received = member.last_heard;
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

bool Membership::is_before_first_step() const {
  // A member that is loading a checkpoint does not know yet where the job stands.
  const auto knows = [](const Member& m) {
    return m.report && m.report->progress && !m.report->reloading;
  };
  return position().step == 0 && any(knows);
}

std::optional<std::string> Membership::compare(const Declaration& declaration, bool participant) {
  if (participant && !shape_) shape_ = declaration.shape;
  if (shape_ && declaration.shape && shape_ != declaration.shape) {
    return difference(*declaration.shape, *shape_);
  }
  if (!declaration.complete) return std::nullopt;
  if (participant) references_.try_emplace(declaration.coords(), declaration);
  const auto reference = references_.find(declaration.coords());
  return reference == references_.end() ? std::nullopt : difference(declaration, reference->second);
}

void Membership::count_failure(const Member& member) {
  const Hello& hello = member.hello;
  if (hello.expects_faults) return;
  std::set<Generation>& generations = failures_[{hello.peer.host, hello.device}];
  if (generations.size() < max_failures) generations.insert(view_.generation);
}

void Membership::bar_device(const Member& member) {
  if (!member.hello.device.empty()) barred_.emplace(member.hello.peer.host, member.hello.device);
}

std::optional<std::string> Membership::why_barred(const Hello& hello) const {
  const auto others_remain = [&](bool same_host_counts) {
    return any([&](const Member& other) {
      return other.hello.peer.host != hello.peer.host ||
             (same_host_counts && other.hello.device != hello.device);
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
        barred_.contains(where) || (!device.empty() && generations.size() >= max_failures);
    if (bad_device && device == hello.device && others_remain(true)) {
      return fmt::format("device '{}' of host '{}' has failed {} times", device, host,
                         generations.size());
    }
    // The failures of a barred device are explained, so they do not count against its host.
    if (!bad_device) of_host.insert(generations.begin(), generations.end());
  }
  if (of_host.size() < max_failures || !others_remain(false)) return std::nullopt;
  return fmt::format("host '{}' has failed {} times", hello.peer.host, of_host.size());
}

}  // namespace regroup::protocol
