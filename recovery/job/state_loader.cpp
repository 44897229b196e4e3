#include "recovery/job/state_loader.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "recovery/state/mirrors.hpp"
#include "src/base/log.hpp"

namespace regroup {

using namespace protocol;

void StateLoader::load() {
  runtime_.latch.check();
  runtime_.failpoints.hit(Point::start);
  transactions_.forget_attempt();
  table_.drop_ranges();
  table_.lay_out(session_.view(), runtime_.rank, runtime_.options.replicas);
  Checkpointer* checkpointer = saver_.checkpointer();
  const Checkpointer::Holder holder = saver_.holder(session_.view());
  if (checkpointer) {
    saver_.fetch_earlier_save(world_);
    // An earlier job's claim on the folder may have to expire first, and no peer must time out.
    const Duration wait = 4 * checkpoint::Claim::lease;
    const Registration phase = runtime_.options.op_timeout < wait
                                   ? runtime_.long_phase("claiming the checkpoint folder", wait)
                                   : Registration();
    checkpointer->take_folder(runtime_.member, world_);
  }
  const std::optional<Restored> restored =
      restore(reader(), checkpointer, saver_.snapshots().tier(), machine_.reload(),
              runtime_.options.resume_step, world_);
  if (!restored && !checkpointer && declarations_.first_step() == 0) saver_.recall_earlier_save();
  if (!restored && !start_afresh()) return;
  saver_.weights().note_load();
  table_.restore();
  table_.raise_damage();
  exchange_mirrors(table_, world_);
  commit_mirrors(table_);
  table_.settle();

  loaded_.reset();
  std::optional<Position> position;
  if (restored) {
    position = position_of(restored->id);
    loaded_ = {*restored, *position};
    if (!restored->is_from_memory) saver_.set_saved_step(restored->id.step);
    saver_.snapshots().note_loaded(restored->id.step);
    has_state_since_ = std::min(has_state_since_.value_or(*position), *position);
  } else if (declarations_.first_step() > 0) {
    has_state_since_ = position = Position{declarations_.first_step()};
    saver_.snapshots().take_now(*position);
  } else {
    has_state_since_ = Position{};
  }
  if (checkpointer) checkpointer->reserve(holder);
  machine_.loaded(position);
  // The hooks run last, because they may ask for the job's new position.
  if (machine_.holds_state()) declarations_.run_restore_hooks();
}

StateReader StateLoader::reader() {
  return {saver_.holder(session_.view()), declarations_.reshard_hook(),
          [this] { runtime_.failpoints.hit(Point::load); }};
}

/// Returns the furthest position at which the job's state equals the checkpoint's. If nothing was
/// written between the stored position and the call that the ranks are in, that is the opening of
/// this call, and the job can go on without returning to an earlier call. A collective of the
/// world.
Position StateLoader::position_of(const checkpoint::Id& id) {
  const Position stored = id.stage == 0 ? Position{id.step, declarations_.counters().section}
                                        : Position{id.step, id.stage / 2, id.stage % 2 == 1};
  const Position opening = machine_.program().opening();
  const bool has_seen_all =
      opening.step == id.step && id.step > 0 && has_state_since_ && *has_state_since_ <= stored;
  std::array<std::int64_t, 2> facts{has_seen_all ? opening.section : 0,
                                    writes_.last_write() > stored};
  world_.all_reduce(facts, ReduceOp::max);
  const auto [section, was_written] = facts;
  return section != 0 && !was_written ? std::max(stored, Position{id.step, section, true}) : stored;
}

/// Broadcasts each replicated and rewound state from one member's memory, runs the start hooks, and
/// initialises sharded state. Returns false if no member has that memory.
bool StateLoader::start_afresh() {
  const Batching& batching = declarations_.batching();
  std::int64_t& consumed = declarations_.counters().consumed = 0;
  for (std::int64_t step = 0; step < declarations_.first_step(); ++step) {
    consumed += batching.ramp ? batching.ramp(consumed) : batching.microbatches;
  }
  // The source is a member that has done all the start-up work. Among those the oldest is
  // preferred, as it is the least likely to have missed some without saying so.
  const View& view = session_.view();
  std::vector<std::uint8_t> has_missed(view.world());
  world_.all_gather(std::array<std::uint8_t, 1>{has_missed_start_up_}, has_missed);
  const auto preference = [&](Rank rank) {
    return std::pair(has_missed[rank], view.ranks[rank].peer.member);
  };
  std::map<std::string, Batch> broadcasts;
  for (const auto& entry : table_.entries()) {
    if (entry->is(StateKind::per_rank)) continue;
    const auto source = std::ranges::min_element(entry->group, {}, preference);
    if (has_missed[*source] != 0 && !declarations_.is_counters(*entry)) {
      machine_.cannot_start(
          fmt::format("no member that did all the start-up work is left to give '{}' its first "
                      "contents, so the job must begin anew",
                      entry->declaration.name));
      return false;
    }
    if (entry->is(StateKind::sharded)) continue;
    const auto root = static_cast<Rank>(source - entry->group.begin());
    const std::string& name = entry->declaration.group;
    if (entry->declaration.resizable) {
      auto count = static_cast<std::int64_t>(entry->memory.count());
      runtime_.group(name).broadcast({&count, 1}, root);
      entry->fit_memory(count);
    }
    if (entry->memory.count() == 0) continue;
    if (entry->memory
            .on_device()) {  // States may be on different streams, which no batch can span.
      runtime_.group(name).broadcast(entry->memory, root);
      continue;
    }
    if (!broadcasts.contains(name)) broadcasts.emplace(name, runtime_.group(name).batch());
    broadcasts.at(name).broadcast(entry->memory, root);
  }
  for (auto& [name, batch] : broadcasts) batch.run();
  table_.lay_out(view, runtime_.rank, runtime_.options.replicas);  // Sizes may have changed.
  declarations_.on_start.run();
  transactions_.drain_device();
  // A peer that has aborted a device operation may have left garbage in this member's buffers. Such
  // a peer never enters this barrier, so the garbage is not taken for the initial state.
  world_.barrier();
  table_.initialize();
  has_missed_start_up_ = false;
  return true;
}

/// This member got the job's state in an earlier call. Its program has since repeated, on that
/// state, what the other members did long ago, such as loading weights or stepping a scheduler.
/// This undoes those writes.
void StateLoader::catch_up() {
  const bool has_checksums = runtime_.options.verify_state;
  table_.verify_all();
  const bool has_written = !table_.take_damage().empty() || !has_checksums;
  if (!has_checksums) table_.mark_in_place_stale();  // Any of that memory may have been written.
  if (has_written && loaded_ && loaded_->position == machine_.position()) try {
      // In a job that resumes, all ranks have repeated those writes, so no peer has a good copy.
      MemoryTier* memory = loaded_->source.is_from_memory ? saver_.snapshots().tier() : nullptr;
      const checkpoint::Store& store = memory ? memory->store() : saver_.checkpointer()->store();
      // If parts lie on other hosts, the recovery below loads the checkpoint again.
      const bool is_shared = !memory && !saver_.checkpointer()->is_per_host();
      if (is_shared || store.is_complete(loaded_->source.id))
        reader().read(store, loaded_->source.id);
      table_.settle();
    } catch (const std::runtime_error& error) {
      log::warning("cannot read {} again: {}", to_string(loaded_->source.id), error.what());
    }
  declarations_.restore_state();
  // A recovery fetches the ranges that are still bad, and publishes again.
  if (has_written) session_.abort(Cause::membership, "it has caught up with the job");
  machine_.caught_up(has_written);
}

}  // namespace regroup
