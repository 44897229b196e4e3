#include "tests/sim/checker.hpp"

#include <algorithm>

#include "tests/sim/process.hpp"

namespace regroup::sim {

using namespace protocol;

void Checker::note_vote(const View& view, const Transaction& transaction, const Trainer& voter,
                        const std::vector<Range>& wanted) {
  Ballot& ballot = ballots_[{view.stamp(), transaction.target}];
  for (const Range range : wanted) {
    for (std::uint64_t i = range.begin; i < range.end; ++i) {
      const std::uint64_t value = voter.state()[i];
      require_that(value != 0, "a rank trains with a hole in its state");
      require_that(ballot.base == 0 || ballot.base == value, "copies of the state differ");
      ballot.base = value;
    }
  }
  if (++ballot.votes == view.world()) complete(view, transaction, voter.position(), ballot.base);
}

std::uint64_t Checker::value_at(Position position) const {
  const auto found = history_.find(position.before_opening());
  if (found == history_.end()) return 0;
  const bool is_written = position.opened && world_.program_writes;
  return is_written ? changed(found->second, position, 0) : found->second;
}

void Checker::complete(const View& view, const Transaction& transaction, Position from,
                       std::uint64_t base) {
  if (view.stamp() != latest_ && view.generation <= latest_.generation && history_.size() > 1) {
    // An evicted member may wake and cast the last vote of a ballot that the others have left.
    return require_that(late_.insert(view.stamp()).second, "two sides both go on");
  }
  require_that(value_at(from) == base,
               "a step or a write is skipped or applied twice, or the history has forked");
  // The last transaction may be done again, if all who had applied it are gone.
  const bool goes_back = std::distance(history_.upper_bound(from), history_.end()) > 1;
  const bool rolls_back = std::any_of(loads_.upper_bound(latest_), loads_.end(), [&](auto& load) {
    return load.second.first.before_opening() == from.before_opening();
  });
  require_that(!goes_back || rolls_back, "committed steps are lost");
  if (goes_back) ++tally.roll_backs;
  latest_ = view.stamp();
  history_.erase(history_.upper_bound(from), history_.end());
  const Position target = transaction.target;
  if (target != from) {
    history_[target] = is_write(transaction) ? changed(base, target, view.generation) : base;
  }
  const bool is_due = from.opened || (from.section == 0 && from.step % 4 == 0);
  if (world_.policy.can_save() && is_due) checkpoint_ = {from, base};
}

void Checker::note_save(const View& view, Position position, const State& state) {
  ++tally.saves;
  std::uint64_t& saved = saves_[{view.stamp(), position}];
  for (const std::uint64_t value : state) {
    if (value == 0) continue;
    require_that(saved == 0 || saved == value, "two states share one checkpoint");
    saved = value;
  }
}

void Checker::note_rank(const View& view, MemberId member, Rank initial_rank) {
  initial_ranks_[member] = initial_rank;
  if (view.world() != world_.policy.world_size) return;
  std::set<Rank> initial_ranks;
  bool all_have_theirs = true;
  for (Rank rank = 0; rank < view.world(); ++rank) {
    const auto found = initial_ranks_.find(view.peer(rank).member);
    if (found == initial_ranks_.end() || found->second >= view.world()) return;
    initial_ranks.insert(found->second);
    all_have_theirs = all_have_theirs && found->second == rank;
  }
  require_that(all_have_theirs || std::ssize(initial_ranks) < view.world(),
               "the job is whole, but a member does not have its rank back");
}

Checker::Checkpoint Checker::load(const View& view) {
  return loads_.try_emplace(view.stamp(), checkpoint_).first->second;
}

void Checker::note_message(MemberId to, const CoordinatorMessage& message) {
  if (const auto* decision = std::get_if<Decision>(&message)) {
    if (decision->cut_short) ++tally.decisions_resent;
    if (decision->reload && !decision->reload->may_start_afresh && has_stepped() &&
        !world_.lease_store) {
      require_that(has_lost_copies_ || has_saved_in_emergency_ || tally.evictions > 0,
                   "the job rolls back while a copy lives");
    }
  } else if (const auto* end = std::get_if<End>(&message)) {
    const Process* process = world_.find(to);
    const bool lives =
        process != nullptr && process->alive() && !process->trainer.value().has_ended();
    if (end->reason == Terminated::Reason::evicted && lives) ++tally.evictions;
  }
}

void Checker::check_copies() {
  std::set<std::pair<ModelCoords, std::size_t>> held;
  std::set<ModelCoords> filled;
  const Position last_voted = history_.empty() ? Position{} : history_.rbegin()->first;
  for (const auto& process : world_.processes()) {
    const std::optional<Trainer>& trainer = process->trainer;
    if (!process->alive() || !trainer || !trainer->is_active()) continue;
    // A donor that is stuck in the last recovery still holds state, but the ranks have gone on.
    if (!trainer->has_rank() && trainer->position() < last_voted) continue;
    // A member with no state does not count: it may be a newcomer whose admission nobody else knows
    // of.
    const bool has_state =
        std::ranges::any_of(trainer->state(), [](auto each) { return each != 0; });
    if (!trainer->leaving() && has_state) filled.insert(trainer->model_coords().value());
    for (std::size_t i = 0; i < State().size(); ++i) {
      if (trainer->state()[i] != 0 && !trainer->is_overwritten())
        held.emplace(trainer->model_coords().value(), i);
    }
  }
  has_lost_copies_ = has_lost_copies_ || held.size() < world_.shape.tp * State().size() ||
                     std::ssize(filled) < world_.shape.tp;
}

}  // namespace regroup::sim
