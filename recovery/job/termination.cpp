#include "recovery/job/termination.hpp"

#include <algorithm>

#include "recovery/protocol/planner/host_loss_risk.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"

namespace regroup {
namespace {

using namespace protocol;
using Reason = Terminated::Reason;

/// A shared file system does not announce a peer's new file, so members poll the checkpoint folder.
constexpr Duration folder_poll_interval = std::chrono::milliseconds(20);

}  // namespace

// The state machine's way to an end.

void Termination::lose_coordinator(const std::string& why) {
  watchdog_.cancel();
  machine_.lose_coordinator(!declarations_.is_retired() && !outcome_, why);
  if (!machine_.is_alone()) return;
  if (auto fault = runtime_.latch.fault(); fault && fault->cause != Cause::membership) {
    // The peer that an operation waited for may itself have been waiting, so it is not blamed.
    if (fault->cause == Cause::timeout) {
      fault->member = MemberId::none;
      fault->rank = -1;
    }
    runtime_.journal.record(trace::Faulted::of(*fault));
  }
  runtime_.record_phase(trace::Phase::save);
  // This makes the client disconnect, in case the coordinator is alive and only silent.
  runtime_.latch.end({Reason::failed, why});
}

void Termination::save_emergency_checkpoint() {
  const bool is_alone = machine_.is_alone();
  if (!is_alone) {
    runtime_.failpoints.hit(Point::decided);
    runtime_.record_phase(trace::Phase::save);
  }
  saved_in_ = is_alone ? session_.state_view() : machine_.decision().value().view;
  const bool is_worth_saving =
      runtime_.step() > 0 && !machine_.distrusts_state() && !saver_.refuses_weights(false);
  has_written_part_ =
      is_worth_saving && saver_.save_emergency(*saved_in_, machine_.position(), false);
  if (!is_alone) {
    // The coordinator ends the job once every member has saved or died, and await() then throws.
    session_.client().send(Saved{has_written_part_});
    while (session_.client().await()) continue;
  }
  machine_.done();
}

/// The member has voted, and no coordinator can tell it the result. A peer's emergency checkpoint
/// of a position past that vote proves that the transaction was committed.
void Termination::watch_for_peer() {
  const Position target = machine_.transaction().value().target;
  const Checkpointer* checkpointer = saver_.checkpointer();
  std::optional<Position> found;
  const auto look = [&] {
    for (const Position position : {target, target.opening()}) {
      if (checkpointer->begun(session_.state_view(), position)) found = position;
    }
    return found.has_value();
  };
  const Duration timeout = std::min(options_.heartbeat_timeout, options_.grace_period / 8);
  if (checkpointer) poll_until(timeout, folder_poll_interval, look);
  machine_.found_peer(found);
}

void Termination::give_up() {
  const End& ending = machine_.ending();
  // The other members hold parts of the state too, and save them when this End reaches them.
  if (ending.save || ending.restart) session_.client().send(ending);
  // The coordinator's answer ends the job, with a restart if that is possible, and await() throws.
  while (ending.restart && session_.client().await()) continue;
  if (saved_in_ && saver_.checkpointer() && runtime_.step() > 0 && !saver_.has_refused()) {
    await_checkpoint(*saved_in_, machine_.position(), runtime_.orderly_wait());
  }
  if (machine_.is_alone() && job_goes_on_elsewhere()) {
    throw Terminated(Reason::evicted, ending.message + ", and the job goes on without this member");
  }
  watchdog_.cancel();
  throw Terminated(settle({ending.reason, ending.message}, ending.save));
}

/// This member may only be cut off from the members on other hosts. If those are still training,
/// they keep renewing the job's claim on the checkpoint folder, and nothing else would show it.
bool Termination::job_goes_on_elsewhere() {
  const auto is_elsewhere = [&](const View::Slot& slot) { return slot.peer.host != options_.host; };
  Checkpointer* checkpointer = saver_.checkpointer();
  if (!checkpointer || saver_.is_in_emergency_folder() || session_.client().end()) return false;
  return std::ranges::any_of(session_.view().ranks, is_elsewhere) &&
         checkpointer->is_kept_by_others(runtime_.generation, 3 * options_.heartbeat_timeout);
}

/// No coordinator says when the other members have saved. So this waits until the parts in the
/// folder are complete and the checkpoint is finalized, or until they have not grown for `timeout`.
void Termination::await_checkpoint(const View& view, Position position, Duration timeout) {
  if (saver_.checkpointer() == nullptr) return;
  // The member may move to another folder meanwhile.
  const auto finalize = [&] {
    if (has_written_part_) saver_.follow_peers(view, position);
    return saver_.checkpointer() == nullptr || saver_.checkpointer()->finalize(view, position);
  };
  const auto bytes_so_far = [&] { return saver_.checkpointer()->bytes_so_far(view, position); };
  // Other parts never show up in a host's own folder.
  if (saver_.checkpointer()->is_per_host()) timeout = Duration::zero();
  std::uint64_t bytes = bytes_so_far();
  while (!poll_until(timeout, folder_poll_interval, finalize)) {
    const std::uint64_t before = std::exchange(bytes, bytes_so_far());
    if (bytes == before || timeout == Duration::zero()) return;
  }
}

/// Ends this member's share in a checkpoint that the coordinator has ordered. `is_saved` if all
/// members have written their parts, though some may have had to write in the emergency folder.
void Termination::conclude_save(const View& view, bool is_saved) {
  if (has_written_part_ && !options_.checkpoint_dir.empty()) {
    saver_.follow_peers(view, machine_.position());
    if (is_saved && saver_.is_in_emergency_folder()) {
      await_checkpoint(view, machine_.position(),
                       std::min(options_.grace_period, options_.heartbeat_timeout));
    }
  }
  if (is_saved && saver_.checkpointer())
    saver_.checkpointer()->note_complete(view, machine_.position());
}

// The outcome.

const Terminated& Termination::settle(const Terminated& ending, bool must_save) {
  runtime_.latch.end(ending);
  if (outcome_) return *outcome_;
  const Reason reason = ending.reason();
  const bool is_stop = reason == Reason::stopped;
  const std::optional<End> coordinator_end = session_.client().end();
  const bool is_told_to_save = coordinator_end && coordinator_end->save;
  // Many scripts save their result on rank 0 only, so without that worker it may not be saved.
  const bool lacks_saver =
      coordinator_end && coordinator_end->lacks_rank_zero && options_.save_without_rank_zero;

  // 1. Save.
  if (coordinator_end && saved_in_) conclude_save(*saved_in_, coordinator_end->is_saved);
  if ((coordinator_end || reason == Reason::finished) && can_save()) {
    must_save = saver_.checkpointer() && reason == Reason::finished
                    ? !saver_.checkpointer()->has_step(runtime_.step())
                    : must_save || is_told_to_save || lacks_saver;
  }
  // With no End from the coordinator, this member is the first to know that the job ends, or it
  // ends for a reason of its own.
  if (!coordinator_end && !runtime_.comm.device_is_stuck()) {
    must_save = must_save || (reason == Reason::mismatch && can_save()) ||
                (reason == Reason::failed && holds_last_copy());
  }
  if (must_save && !saved_in_) {
    save_alone(
        std::min(runtime_.orderly_wait(), is_stop ? Duration::max() : options_.heartbeat_timeout));
  }

  const bool has_lost_steps = is_stop || reason == Reason::state_lost;
  const auto spilled = has_lost_steps ? saver_.snapshots().spill() : std::nullopt;
  if (spilled && saver_.checkpointer() && spilled->folder != saver_.checkpointer()->folder()) {
    saver_.move_to_emergency_folder();
  }

  // 2. Word the outcome. Reason::stopped promises that the job can resume, so it needs a complete
  // checkpoint.
  outcome_ = ending;
  const bool may_have_saved = is_stop || must_save || spilled || saver_.is_in_emergency_folder();
  if (may_have_saved && (runtime_.step() > 0 || spilled)) saver_.emergency_checkpointer();
  Checkpointer* checkpointer = saver_.checkpointer();
  const bool has_moved = checkpointer && saver_.is_in_emergency_folder();
  const auto saved = checkpointer && may_have_saved ? checkpointer->describe_best() : std::nullopt;
  const std::string how =
      has_moved ? "to resume, give --checkpoint-dir " + quote(checkpointer->folder().string())
                : "run again to resume";
  if (reason == Reason::drained && runtime_.comm.device_is_stuck()) {
    outcome_.emplace(Reason::failed, "NCCL's abort has hung, so this member has left the job");
  } else if (has_lost_steps && saved && (is_stop || spilled)) {
    outcome_.emplace(Reason::stopped, fmt::format("{}; {}; {}", ending.what(), *saved, how));
  } else if (is_stop) {
    const char* problem =
        runtime_.step() > 0 ? "no whole checkpoint was written" : "no step was committed";
    outcome_.emplace(Reason::failed, fmt::format("{}; {}", ending.what(), problem));
  } else if (saved && (has_moved || reason != Reason::finished)) {
    log::warning(
        "{}{}; {}",
        lacks_saver
            ? "the worker that began as rank 0 is gone, and its script may have saved nothing, so "
            : "",
        *saved, how);
  }

  // 3. Pass the outcome on to the launcher, the checkpoint folder and the journal.
  runtime_.launcher.update([&](WorkerStatus& status) {
    status.end = machine_.is_alone() ? reason : runtime_.latch.ending().value().reason();
    status.has_last_copy = is_told_to_save;
    status.has_saved = is_stop && saved;
    if (coordinator_end) status.restart = coordinator_end->restart;
  });
  const bool ends_job =
      is_stop || reason == Reason::state_lost || reason == Reason::mismatch ||
      (coordinator_end && (reason == Reason::finished || coordinator_end->restart));
  if (checkpointer) {
    checkpointer->leave_folder(ends_job && machine_.is_admitted() &&
                               (coordinator_end || !machine_.is_alone()));
  }
  record_in_journal(*outcome_);
  return *outcome_;
}

void Termination::note_end(const Terminated& ending) {
  watchdog_.cancel();
  runtime_.step_timer.end_attempt();
  settle(ending, false);
}

void Termination::terminate(const Terminated& ending) {
  note_end(ending);
  throw Terminated(outcome_.value());
}

void Termination::record_in_journal(const Terminated& outcome) {
  runtime_.journal.record(trace::Ended::of(outcome.reason(), outcome.what()));
  runtime_.journal.flush(std::chrono::seconds(1));
}

// What the member's state is worth.

bool Termination::can_save() const {
  const bool has_state = machine_.holds_state() || machine_.is_closed();
  return has_state && runtime_.step() > 0 && declarations_.is_frozen() && !table_.retired() &&
         !is_torn_ && !machine_.distrusts_state();
}

bool Termination::holds_last_copy() const {
  const View& view = session_.state_view();
  if (!can_save() || !fits(view.shape, view.world())) return false;
  // Until a recovery is complete, the other holders in the view may not have their copies yet.
  return runtime_.generation != recovered_generation_ ||
         loses_state(view, declarations_.declaration().states, options_.replicas,
                     [&](MemberId id) { return id == runtime_.member; });
}

bool Termination::verify_intact() {
  const bool is_unchanged = table_.verify_in_place().name.empty();
  static_cast<void>(table_.take_damage());
  return is_unchanged;
}

// Saving with no agreement among the members.

/// Parts combine only if they have the same position. So the member saves under the position that
/// the other members most likely have too.
void Termination::save_alone(Duration timeout) noexcept try {
  if (!can_save() || saver_.refuses_weights(false)) return;
  if (saver_.emergency_checkpointer() == nullptr) return;
  Position position = machine_.position();
  // The ranks that have finished never began the call that this member has opened.
  if (machine_.is_closed() && writes_.can_undo_opening()) {
    table_.put_back_saved();
    position = position.before_opening();
  }
  // The program may have overwritten its weights after its last call, on some ranks or on all. The
  // checkpoint may then never be complete, so the member does not wait for it.
  const bool was_intact = verify_intact();
  has_written_part_ =
      saver_.save_emergency(session_.state_view(), position, runtime_.state_lock.is_in_program());
  saver_.set_saved_step(runtime_.step());
  await_checkpoint(session_.state_view(), position, was_intact ? timeout : Duration::zero());
} catch (const std::exception& error) {
  log::error("cannot save step {}: {}", runtime_.step(), error.what());
}

/// For a program that has overwritten state between calls and then failed, so that the last commit
/// cannot be saved. Memory may hold half of those writes. That is better than nothing, but only the
/// user can judge it. So it is saved only if the job has no folder, as no launch then reads it
/// unasked.
void Termination::save_overwritten_state() noexcept try {
  Checkpointer* checkpointer = options_.checkpoint_dir.empty() ? saver_.checkpointer() : nullptr;
  if (!saved_in_ || !checkpointer || checkpointer->has_step(runtime_.step())) return;
  if (verify_intact()) return;
  table_.trust_in_place();
  table_.begin_update();
  declarations_.after_update.run();
  table_.end_update(false);
  const Position position = machine_.position().opening();
  checkpointer->save_emergency(saver_.holder(*saved_in_), position);
  await_checkpoint(*saved_in_, position,
                   std::min(options_.heartbeat_timeout, options_.grace_period));
  if (const std::optional<std::string> saved = checkpointer->describe_best()) {
    log::warning(
        "{}, but with what the program has written to its state since, which may be half done. To "
        "resume at its next call all the same, give --checkpoint-dir {}",
        *saved, quote(checkpointer->folder().string()));
  }
} catch (...) {
  log::error("cannot save what is left of step {}: {}", runtime_.step(),
             describe_current_exception());
}

}  // namespace regroup
