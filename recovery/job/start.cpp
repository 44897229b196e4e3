// Where state comes from when no peer has it: a checkpoint, or the program.

#include <algorithm>
#include <array>
#include <map>

#include "recovery/job/job_impl.hpp"
#include "recovery/state/mirrors.hpp"

namespace regroup {

using namespace protocol;
using Reason = Terminated::Reason;

void Job::Impl::load() {
  latch_.check();
  reach(Point::start);
  attempt_ = {};
  table_.drop_ranges();
  table_.lay_out(view_, rank_, options_.replicas);
  if (checkpointer_) {
    // An earlier job's claim may have to lapse first.
    const Duration wait = 4 * checkpoint::Claim::lease;
    const Registration excuse = options_.op_timeout < wait
                                    ? long_phase("claiming the checkpoint folder", wait)
                                    : Registration();
    checkpointer_->take_folder(member_, machine_.reload().may_start_afresh, state_group_);
  }
  const std::optional<checkpoint::Id> id =
      checkpointer_ ? checkpointer_->load(holder(view_), machine_.reload(), state_group_)
                    : std::nullopt;
  if (!id) start_afresh();
  table_.restore();
  exchange_mirrors(table_, state_group_);
  commit_mirrors(table_);
  table_.settle();

  loaded_.reset();
  if (id) {
    loaded_ = {*id, position_of(*id)};
    saved_step_ = id->step;
    has_state_since_ = std::min(has_state_since_.value_or(loaded_->position), loaded_->position);
  } else {
    has_state_since_ = Position{};
  }
  if (checkpointer_) checkpointer_->reserve(holder(view_));
  machine_.loaded(id ? std::optional(loaded_->position) : std::nullopt);
  if (machine_.holds_state()) run_restore_hooks();  // Last, as they may ask for the position.
}

/// A collective of the world. Gives the furthest position that has the checkpoint's state: if
/// nothing was written from there until the call that the ranks are in, it is that call's opening.
Position Job::Impl::position_of(const checkpoint::Id& id) {
  const Position stored = id.stage == 0 ? Position{id.step, counters_.section}
                                        : Position{id.step, id.stage / 2, id.stage % 2 == 1};
  const Position opening = machine_.program().opening();
  const bool has_seen_all =
      opening.step == id.step && has_state_since_ && *has_state_since_ <= stored;
  std::array<std::int64_t, 2> said{has_seen_all ? opening.section : 0, last_write_ > stored};
  state_group_.all_reduce(said, ReduceOp::max);
  const bool is_same_state = said[0] != 0 && said[1] == 0;
  return is_same_state ? std::max(stored, Position{id.step, said[0], true}) : stored;
}

void Job::Impl::start_afresh() {
  // The oldest member of a group is the likeliest to have done all the start-up work.
  std::vector<std::uint8_t> has_missed(view_.world());
  state_group_.all_gather(std::array<std::uint8_t, 1>{missed_start_up_}, has_missed);
  const auto preference = [&](Rank rank) {
    return std::pair(has_missed[rank], view_.ranks[rank].peer.member);
  };
  std::map<std::string, Batch> broadcasts;
  for (const auto& entry : table_.entries()) {
    if (entry->is(StateKind::per_rank)) continue;
    const auto source = std::ranges::min_element(entry->group, {}, preference);
    if (has_missed[*source] != 0 && entry != counters_entry_) {
      throw Terminated(Reason::state_lost,
                       fmt::format("no member that did all the start-up work is left to give '{}' "
                                   "its first contents; start the job again",
                                   entry->declaration.name));
    }
    if (entry->is(StateKind::sharded)) continue;
    const auto root = static_cast<Rank>(source - entry->group.begin());
    const std::string& name = entry->declaration.group;
    if (entry->declaration.resizable) {
      auto count = static_cast<std::int64_t>(entry->memory.count());
      group(name).broadcast({&count, 1}, root);
      entry->fit_memory(count);
    }
    if (entry->memory.count() == 0) continue;
    if (entry->memory.on_device()) {  // A batch cannot span streams.
      group(name).broadcast(entry->memory, root);
      continue;
    }
    if (!broadcasts.contains(name)) broadcasts.emplace(name, group(name).batch());
    broadcasts.at(name).broadcast(entry->memory, root);
  }
  for (auto& [name, batch] : broadcasts) batch.run();
  table_.lay_out(view_, rank_, options_.replicas);  // Sizes may have changed.
  on_start.run();
  drain_device();
  state_group_.barrier();  // A peer that has aborted on its device may have left garbage here.
  table_.initialize();
  missed_start_up_ = false;
}

}  // namespace regroup
