#include "recovery/protocol/coordinator/admissions.hpp"

#include <algorithm>

namespace regroup::protocol {
namespace {

std::string rank_is_taken(Rank rank) {
  return fmt::format(
      "another process has joined as rank {}, and is alive; if this one is of "
      "another job, that needs a port of its own",
      rank);
}

}  // namespace

End Admissions::duplicate_of(Rank rank) { return End::refusal(rank_is_taken(rank)); }

std::optional<Rank> Admissions::initial_rank_of(const Hello& hello) const {
  const bool is_initial = !members_.has_view() && hello.rank && !absent_.contains(*hello.rank);
  return is_initial ? hello.rank : std::nullopt;
}

std::optional<End> Admissions::check(const Hello& hello) {
  const auto refuse = [&](const std::string& why) {
    out_.warn("refused process {} on {}: {}", hello.pid, hello.peer.host, why);
    return End::refusal(why);
  };
  if (members_.size() >= 2 * max_ranks) return refuse("the job has too many members");
  const std::optional<Rank> rank = initial_rank_of(hello);
  if (rank && members_.contains(initial_member_id(*rank))) return refuse(rank_is_taken(*rank));
  if (const auto differs = difference(hello.policy, policy_)) {
    if (!rank) return refuse(*differs);
    return End{End::Reason::mismatch,
               fmt::format("rank {} has other options: {}", *rank, *differs)};
  }
  if (const auto why = members_.why_barred(hello)) return refuse(*why);
  return std::nullopt;
}

MemberId Admissions::admit(Hello hello, Time now) {
  Member* original = hello.rank ? members_.find(initial_member_id(*hello.rank)) : nullptr;
  const std::optional<Rank> rank = initial_rank_of(hello);
  const MemberId id = members_.add(std::move(hello), rank, now).id();
  if (original != nullptr) original->duplicates[id] = std::nullopt;
  out_.events.emplace_back(members_.at(id).arrival(state_.launch));
  welcome(id);
  if (members_.has_view()) out_.send(id, members_.peer_list());
  return id;
}

void Admissions::stop_waiting() {
  for (Rank rank = 0; rank < policy_.world_size; ++rank) {
    if (!members_.contains(initial_member_id(rank))) absent_.insert(rank);
  }
}

std::optional<View> Admissions::initial_view() const {
  if (std::ssize(members_) + std::ssize(absent_) < policy_.world_size) return std::nullopt;
  View view{.term = term_};
  for (Rank rank = 0; rank < policy_.world_size; ++rank) {
    const Member* member = members_.find(initial_member_id(rank));
    if (member == nullptr && !absent_.contains(rank)) return std::nullopt;
    view.ranks.push_back({member != nullptr ? member->hello.peer : Peer{}, {rank}});
  }
  for (const auto& [id, member] : members_) view.run = std::max(view.run, member.hello.last_run);
  ++view.run;
  return view;
}

/// A participant that has missed the last decision gets it now, so that all apply the commit rule
/// alike. It gets no transfers, because the others may have given up the repair by now.
bool Admissions::restore(const Handover& handover, Time now) {
  expected_spares_ = state_.spares;
  spares_deadline_ = now + policy_.heartbeat_timeout;
  const Decision& last = handover.last;
  std::set<MemberId> in_view;
  for (const Peer& peer : succession(last.view)) in_view.insert(peer.member);
  Decision missed = last;
  missed.view = {};
  missed.cut_short =
      last.action == Decision::Action::resume || last.action == Decision::Action::close;

  bool any_behind = false;
  for (const auto& [id, rejoin] : handover.present) {
    if (!in_view.contains(id)) {
      if (auto end = readmit_spare(rejoin, last.saves(), now)) out_.send(id, std::move(*end));
      continue;
    }
    members_.restore(rejoin, now);
    members_.compare(rejoin.declaration, true);
    if (rejoin.view == last.view.stamp()) continue;
    any_behind = true;
    Decision own = missed;
    if (rejoin.view != own.delta.base) own.delta = delta_between(nullptr, last.view);
    out_.send(id, std::move(own));
  }
  members_.adopt(last.view);
  members_.skip_ids(handover.last_id);
  for (const auto& [id, member] : members_) {
    out_.events.emplace_back(member.arrival(state_.launch));
    welcome(id);
  }
  for (const MemberId id : members_.spares()) out_.send(id, members_.peer_list());
  return any_behind && missed.cut_short;
}

std::optional<End> Admissions::readmit_spare(const Rejoin& rejoin, bool is_job_ending, Time now) {
  if (rejoin.finished) return End{End::Reason::finished, "this member has finished"};
  if (rejoin.admitted) return End::left_behind();
  if (is_job_ending) return End::of_spare();
  Member& member = members_.restore(rejoin, now);
  expected_spares_ = std::max(expected_spares_ - 1, 0);
  if (rejoin.offered) member.offered_at = now;
  return std::nullopt;
}

Admissions::Review Admissions::review_spares() const {
  Review review;
  auto& [dismissals, overtaken] = review;
  for (const MemberId id : members_.spares()) {
    const Member& spare = members_.at(id);
    if (spare.leaving) {
      dismissals.emplace_back(
          id, spare.failure ? End{End::Reason::failed, spare.failure->text}
                            : End{End::Reason::drained, "this member has left the job, as asked"});
      continue;
    }
    if (spare.hello.device == Options::no_device && members_.uses_devices() && !spare.report) {
      dismissals.emplace_back(
          id, End::refusal("this spare has no GPU, and the ranks use theirs. A lost worker is "
                           "started again on its own GPU; for spares, add a spare node"));
      continue;
    }
    if (!spare.report) continue;
    const Report& report = *spare.report;
    const bool is_behind = !report.declaration.complete && state_.has_stepped;
    if (const auto differs = members_.compare(report.declaration, false)) {
      dismissals.emplace_back(id, End::refusal(*differs));
    } else if (is_behind && report.activity == Activity::raw) {
      dismissals.emplace_back(id, End::refusal("it runs start-up collectives that the others are "
                                               "long past; put them in Job::once()"));
    } else if (is_behind) {
      overtaken.push_back(id);
    }
  }
  return review;
}

}  // namespace regroup::protocol
