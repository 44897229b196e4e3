// What a program writes to protected state between its calls of run() and once().

#include <utility>

#include "recovery/job/job_impl.hpp"
#include "recovery/state/mirrors.hpp"
#include "src/base/log.hpp"

namespace regroup {

/// It is local, and comes before any report of the new call. So whatever moves from this member to
/// a peer or a checkpoint has the writes, under a position that says so.
void Job::Impl::adopt_writes() {
  const std::optional<std::uint64_t> before = table_.digest();
  const std::optional<std::uint64_t> in_place_before = table_.digest(false);
  const bool was_opened = machine_.position().opened;
  if (!was_opened) table_.keep_saved();
  table_.begin_update();
  {
    const NoOperations local(comm_, "in an update");
    after_update.run();
  }
  table_.end_update(false);
  if (const auto written = table_.adopt_derived()) written_derived_ = written;
  if (!retired()) extrapolate_mirrors(table_);
  note_writes(before, machine_.position().opening());
  machine_.done();
  can_undo_opening_ = (was_opened ? can_undo_opening_ : machine_.position().opened) &&
                      in_place_before && in_place_before == table_.digest(false) &&
                      !written_derived_;
}

/// All ranks have begun this call, or the job has moved state under that position.
void Job::Impl::confirm_opening() {
  can_undo_opening_ = false;
  table_.forget_saved();
}

void Job::Impl::note_writes(std::optional<std::uint64_t> digest_before,
                            protocol::Position position) {
  if (!digest_before || digest_before != table_.digest()) last_write_ = position;
}

void Job::Impl::check_adopted_writes() {
  checker_.check_opening();

  // The next publish overwrites derived memory. A write to it lasts only if a hook has carried it
  // over into the state that the memory derives from.
  std::int32_t any_written = written_derived_ ? 1 : 0;
  state_group_.all_reduce({&any_written, 1}, ReduceOp::max);
  if (any_written == 0) return;
  publish();
  const std::optional<std::uint64_t> written = std::exchange(written_derived_, std::nullopt);
  const bool is_lost = written && written != table_.derived_digest();
  std::int32_t is_lost_on_all = is_lost ? 1 : 0;
  group("dp-cp").all_reduce({&is_lost_on_all, 1}, ReduceOp::min);
  const char* mistake =
      is_lost_on_all != 0
          ? "the program has written derived memory, such as a sharded optimizer's parameters, "
            "outside a step, and the next publish would undo that. Write it before the first run()"
          : "derived memory, such as a sharded optimizer's parameters, has changed outside a step. "
            "Either the program has written it on some ranks only, as in `if rank == 0: load()`, "
            "and must write it alike on all; or memory is damaged";
  checker_.refuse_together(is_lost ? mistake : "");
}

/// This member got the job's state in an earlier call, and its program has since run on that state
/// what the others ran long ago: loaded weights, or stepped a scheduler.
void Job::Impl::catch_up() {
  table_.verify_all();
  const bool has_written = !table_.take_damage().empty() || !options_.verify_state;
  if (!options_.verify_state) table_.withdraw_in_place();  // Nothing shows what it has written.
  if (has_written && loaded_ && loaded_->position == machine_.position()) try {
      // All ranks of a job that resumes have done the same, so no peer has a good copy.
      checkpointer_->read(holder(view_), loaded_->id);
      table_.settle();
    } catch (const std::runtime_error& error) {
      log::warning("cannot read {} again: {}", to_string(loaded_->id), error.what());
    }
  restore();
  // The recovery fetches what is missing, and publishes again.
  if (has_written) abort(Cause::membership, "it has caught up with the job");
  machine_.caught_up(has_written);
}

void Job::Impl::restore() {
  if (table_.restore()) run_restore_hooks();
}

void Job::Impl::run_restore_hooks() {
  const Busy restoring(is_restoring_);
  const NoOperations local(comm_, "in a restore hook");
  after_restore.run();
}

}  // namespace regroup
