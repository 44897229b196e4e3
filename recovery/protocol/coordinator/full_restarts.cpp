#include "recovery/protocol/coordinator/full_restarts.hpp"

#include <algorithm>
#include <vector>

namespace regroup::protocol {

std::optional<End> FullRestarts::redirect(const Hello& hello) const {
  if (!followed_ || !hello.has_launcher || hello.policy.world_size == followed_->world) {
    return std::nullopt;
  }
  return End{.reason = End::Reason::drained,
             .message = fmt::format("the job now has {} ranks, so this worker starts again",
                                    followed_->world),
             .restart = followed_};
}

/// Empty if a restart is possible.
std::string FullRestarts::why_impossible() const {
  if (!outlives_workers_) return "the coordinator runs in one of them";
  if (members_.any([](const Member& member) { return !member.hello.has_launcher; })) {
    return "not all have been started by `regroup run`";
  }
  if (!policy_.has_checkpoints()) return "the job keeps no checkpoints, in memory or in a folder";
  return state_.stopping ? "the job is stopping" : "";
}

int FullRestarts::staying() const {
  return static_cast<int>(
      std::ranges::count_if(members_, [](const auto& each) { return !each.second.leaving; }));
}

/// The largest size at which the members that stay could restart, or 0 if there is none.
int FullRestarts::size_for_all() const {
  if (!policy_.strategies.elastic || !why_impossible().empty()) return 0;
  int least = policy_.min_world_size;
  for (const auto& [id, member] : members_) {
    if (member.report) least = std::max(least, member.report->least_restart_size);
  }
  const int size = std::min({staying(), policy_.max_world_size, members_.most_restart_size()});
  return size >= least ? size : 0;
}

/// A program may derive its global batch from the size at which it starts. Only a checkpoint fixes
/// the batch, so a job that has not stepped keeps its size even if it lacks the workers. Otherwise
/// this is the size at which the job began, if it has the members for that, or else its present
/// one.
int FullRestarts::same_size() const {
  const bool keeps_size = staying() >= policy_.world_size || (!state_.has_stepped && staying() > 0);
  return keeps_size ? policy_.world_size : std::min(members_.view().world(), staying());
}

/// A host that leaves takes its memory along, and may have both copies of a part.
bool FullRestarts::have_snapshot() const {
  const View& view = members_.view();
  const auto is_elsewhere = [&](const View::Slot& slot) {
    return slot.peer.host != view.peer(0).host;
  };
  if (members_.leaver() != nullptr && std::ranges::any_of(view.ranks, is_elsewhere)) return false;
  return !members_.any([](const Member& member) {
    return member.rank >= 0 && !(member.report && member.report->has_snapshot);
  });
}

End FullRestarts::restart(int world, const std::string& why) const {
  return {.reason = End::Reason::drained,
          .message = fmt::format("{}; all workers start again, as {} ranks", why, world),
          .restart = Restart{world, policy_.max_world_size}};
}

Answer FullRestarts::request() {
  const std::string why = state_.paused ? "the job is paused" : why_impossible();
  if (!why.empty()) return {false, "the workers cannot be restarted: " + why};
  is_requested_ = true;
  return {true, "all workers start again at the next step boundary"};
}

bool FullRestarts::wants_boundary(Time now) {
  if (is_requested_) return true;
  if (members_.spares().empty() || members_.most_restart_size() == 0 || !may_grow_ ||
      !state_.has_stepped || size_for_all() <= members_.view().world()) {
    spare_since_.reset();
    return false;
  }
  // The workers of a host that returns arrive one by one, and one restart should take them all in.
  if (!spare_since_) spare_since_ = now;
  return size_for_all() == policy_.max_world_size ||
         now >= *spare_since_ + 2 * policy_.heartbeat_timeout;
}

std::optional<End> FullRestarts::at_boundary(const GenerationEnd& ending, std::string& stop) {
  const int larger = members_.most_restart_size() > 0 ? size_for_all() : 0;
  const bool grows = larger > members_.view().world();
  const bool is_quiet = ending.sent_snapshot_yield && !ending.fault && members_.leaver() == nullptr;
  if (!is_quiet || !(is_requested_ || grows)) return std::nullopt;
  const int world = grows ? larger : same_size();
  const char* why = is_requested_ ? "the job was asked to restart" : "more workers have come";
  if (world >= policy_.min_world_size && why_impossible().empty()) {
    if (have_snapshot()) return restart(world, why);
    if (policy_.can_save()) {
      after_saving_ = restart(world, why);
      stop = why;
      return std::nullopt;
    }
  }
  out_.warn("{}, but it goes on as it is: it has too few workers, or no room for a checkpoint",
            why);
  is_requested_ = may_grow_ = false;
  return std::nullopt;
}

std::optional<End> FullRestarts::instead_of(const std::variant<std::monostate, Plan, End>& choice) {
  const auto* plan = std::get_if<Plan>(&choice);
  const auto* end = std::get_if<End>(&choice);
  const bool gives_up = end != nullptr || (plan != nullptr && plan->decision.saves());
  const auto distrusts = [](const Member& m) { return m.report && m.report->roll_back_to; };
  const int world = members_.view().world();
  // Checkpoints that are not to be trusted have to be revoked by a roll-back first.
  if (!gives_up || !can_resize() || size_for_all() >= world || members_.any(distrusts)) {
    return std::nullopt;
  }
  End smaller = restart(size_for_all(), "no replacement has come, and the program cannot shrink");
  // With an End the planner has found nothing to save.
  if (end != nullptr || have_snapshot()) return smaller;
  if (policy_.can_save()) after_saving_ = std::move(smaller);
  return std::nullopt;
}

End FullRestarts::answer(End asked) const {
  const bool is_cured = std::exchange(asked.restart, std::nullopt).has_value() &&
                        same_size() >= policy_.min_world_size && why_impossible().empty();
  return is_cured ? restart(same_size(), asked.message) : asked;
}

/// Hosts keep their order, and the ranks on each host theirs. Spares come last on their host.
std::map<MemberId, End> FullRestarts::address(const End& end) const {
  const auto order = [](const Member& member) { return member.rank < 0 ? max_ranks : member.rank; };
  std::vector<const Member*> chosen;
  std::map<MemberId, End> ends;
  for (const auto& [id, member] : members_) {
    ends[id] =
        member.leaving ? End{End::Reason::drained, "this member has left the job, as asked"} : end;
    if (!member.leaving) chosen.push_back(&member);
  }
  std::ranges::stable_sort(chosen, {}, [&](const Member* member) { return order(*member); });
  chosen.resize(std::min<std::size_t>(chosen.size(), end.restart.value().world));
  std::map<std::string_view, std::size_t> hosts;
  for (const Member* member : chosen) hosts.emplace(member->hello.peer.host, hosts.size());
  std::ranges::stable_sort(chosen, {},
                           [&](const Member* member) { return hosts[member->hello.peer.host]; });
  for (Rank rank = 0; rank < std::ssize(chosen); ++rank) {
    ends[chosen[rank]->id()].restart.value().rank = rank;
  }
  return ends;
}

}  // namespace regroup::protocol
