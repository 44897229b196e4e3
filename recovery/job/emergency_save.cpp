// How a member ends when the job cannot go on.

#include <fmt/chrono.h>

#include <algorithm>
#include <thread>

#include "recovery/job/job_impl.hpp"
#include "recovery/protocol/planner/host_loss_risk.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"
#include "src/mesh/group_rule.hpp"

namespace regroup {

using namespace protocol;
using Reason = Terminated::Reason;

namespace {

/// A shared file system gives no other way to hear of a peer's file.
bool poll(Duration patience, const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() >= deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  return true;
}

/// The same on all members, which may have nobody to agree through.
std::string emergency_folder_name(std::int64_t launch) {
  const std::chrono::milliseconds time(launch / 1'000'000);
  return fmt::format("regroup-checkpoints-{:%Y%m%d-%H%M%S}-{:03}",
                     fmt::gmtime(static_cast<std::time_t>(time.count() / 1000)),
                     time.count() % 1000);
}

}  // namespace

void Job::Impl::lose_coordinator(const std::string& why) {
  has_noticed_end_ = true;
  machine_.lose_coordinator(!retired() && !ending_, why);
  if (!machine_.is_alone()) return;
  if (std::optional<Fault> fault = latch_.fault(); fault && fault->cause != Cause::membership) {
    if (fault->cause == Cause::timeout) {  // Whom it has waited for may have been waiting too.
      fault->member = MemberId::none;
      fault->rank = -1;
    }
    journal_.record(trace::Faulted::of(*fault));
  }
  enter(trace::Phase::save);
  latch_.end(Terminated(Reason::failed, why));  // Hangs up, in case it is only silent.
}

/// The job's own folder if it has one, and else a new one. Null if none can be had.
Checkpointer* Job::Impl::emergency_checkpointer() {
  if (checkpointer_ && (is_in_new_folder_ || !checkpointer_->is_taken())) return &*checkpointer_;
  try {
    open_checkpointer(working_folder_ / emergency_folder_name(launch_));
    is_in_new_folder_ = true;
    return &checkpointer_.value();
  } catch (const std::exception& error) {
    log::error("{}", error.what());
    return nullptr;
  }
}

void Job::Impl::save_emergency_checkpoint() {
  if (!machine_.is_alone()) {
    reach(Point::decided);
    enter(trace::Phase::save);
  }
  saved_in_ = machine_.is_alone() ? state_view_ : machine_.decision().value().view;
  Checkpointer* checkpointer = step() > 0 ? emergency_checkpointer() : nullptr;
  if (checkpointer != nullptr)
    checkpointer->save_emergency(holder(*saved_in_), machine_.position());
  if (!machine_.is_alone()) {
    // The coordinator ends the job once every member has saved or died.
    client_->send(Saved{});
    while (client_->await()) continue;
  }
  machine_.done();
}

void Job::Impl::watch_for_peer() {
  const Position target = machine_.transaction().value().target;
  std::optional<Position> found;
  poll(std::min(options_.heartbeat_timeout, options_.grace_period / 8), [&] {
    for (const Position position : {target, target.opening()}) {
      if (checkpointer_ && checkpointer_->begun(state_view_, position)) found = position;
    }
    return found.has_value() || !checkpointer_;
  });
  machine_.found_peer(found);
}

void Job::Impl::give_up() {
  const End& ending = machine_.ending();
  if (ending.save) client_->send(ending);  // Others hold parts, and save when they hear of it.
  if (saved_in_ && checkpointer_ && step() > 0) {
    await_checkpoint(*saved_in_, machine_.position(), options_.grace_period);
  }
  if (machine_.is_alone() && job_goes_on_elsewhere()) {
    throw Terminated(Reason::evicted, ending.message + ", and the job goes on without this member");
  }
  has_noticed_end_ = true;
  conclude(Terminated(ending.reason, ending.message), ending.save);
  throw Terminated(ending_.value());
}

/// Members on other hosts may be out of reach and well. Only the checkpoint folder can tell.
bool Job::Impl::job_goes_on_elsewhere() {
  const auto is_elsewhere = [&](const View::Slot& slot) { return slot.peer.host != options_.host; };
  if (!checkpointer_ || is_in_new_folder_ || client_->end()) return false;
  return std::ranges::any_of(view_.ranks, is_elsewhere) &&
         checkpointer_->is_kept_by_others(generation_, 3 * options_.heartbeat_timeout);
}

/// No coordinator says when the others have saved, so it waits until the parts add up, or have
/// ceased to grow.
void Job::Impl::await_checkpoint(const View& view, Position position, Duration patience) {
  Checkpointer& checkpointer = checkpointer_.value();
  std::uint64_t bytes = checkpointer.bytes_so_far(view, position);
  while (!poll(patience, [&] { return checkpointer.publish(view, position); })) {
    const std::uint64_t before = std::exchange(bytes, checkpointer.bytes_so_far(view, position));
    if (bytes == before || patience == Duration::zero()) return;
  }
}

bool Job::Impl::can_save() const {
  const bool has_state = machine_.holds_state() || machine_.is_closed();
  return has_state && step() > 0 && declaration_.complete && !table_.retired() && !is_torn_ &&
         !machine_.distrusts_state();
}

/// Whether the program has left its memory as the last commit did.
bool Job::Impl::is_intact() {
  const bool is_unchanged = table_.verify_in_place().empty();
  static_cast<void>(table_.take_damage());
  return is_unchanged;
}

bool Job::Impl::owes_last_step() const {
  const bool is_wanted = !options_.checkpoint_dir.empty() || thrown_;  // Which the program caught.
  return is_wanted && can_save() && !catching_up() && saved_step_ != step();
}

bool Job::Impl::holds_last_copy() const {
  if (!can_save() || !fits(state_view_.shape, state_view_.world())) return false;
  const bool is_in_repair = generation_ != last_recovery_.generation;  // Others may hold nothing.
  return is_in_repair || loses_state(state_view_, declaration_.states, options_.replicas,
                                     [&](MemberId id) { return id == member_; });
}

/// Writes all that it holds, under the position that others are likeliest to have as well.
void Job::Impl::save_alone(Duration patience) noexcept try {
  Checkpointer* checkpointer = can_save() ? emergency_checkpointer() : nullptr;
  if (checkpointer == nullptr) return;
  Position position = machine_.position();
  if (machine_.is_closed() && can_undo_opening_) {  // Those that have finished made no such call.
    table_.put_back_saved();
    position = position.before_opening();
  }
  // The program may have overwritten its weights after its last call, on some ranks or on all.
  const bool was_intact = is_intact();
  checkpointer->save_emergency(holder(state_view_), position, is_in_program_);
  saved_step_ = step();
  await_checkpoint(state_view_, position, was_intact ? patience : Duration::zero());
} catch (const std::exception& error) {
  log::error("cannot save step {}: {}", step(), error.what());
}

void Job::Impl::end(const Terminated& ending) {
  note_end(ending);
  throw Terminated(ending_.value());
}

void Job::Impl::note_end(const Terminated& ending) {
  has_noticed_end_ = true;
  timing_.reset();
  conclude(ending, false);
}

/// Saves what the end calls for, and settles what the member tells its program. Only a whole
/// checkpoint makes a stop one that can be resumed from. For whichever thread has custody.
void Job::Impl::conclude(const Terminated& ending, bool must_save) {
  latch_.end(ending);
  if (ending_) return;
  const Reason reason = ending.reason();
  const std::optional<End> said = client_->end();
  if (said && can_save()) {
    const bool has_folder = checkpointer_ && reason == Reason::finished;
    const bool is_unsaved = said->lacks_rank_zero && options_.save_without_rank_zero;
    must_save =
        has_folder ? !checkpointer_->has_step(step()) : must_save || said->save || is_unsaved;
  }
  // It is the first to know, or ends for a reason of its own.
  if (!said && !comm_.device_is_stuck()) {
    must_save = must_save || (reason == Reason::mismatch && can_save()) ||
                (reason == Reason::failed && holds_last_copy());
  }
  if (must_save && !saved_in_) {
    save_alone(std::min(options_.grace_period,
                        reason == Reason::stopped ? Duration::max() : options_.heartbeat_timeout));
  }

  ending_ = ending;
  const bool may_have_saved = reason == Reason::stopped || must_save || is_in_new_folder_;
  if (may_have_saved && step() > 0) emergency_checkpointer();
  const auto saved =
      checkpointer_ && may_have_saved ? checkpointer_->describe_best() : std::nullopt;
  const std::string how =
      is_in_new_folder_ && checkpointer_
          ? "to resume, give --checkpoint-dir " + quote(checkpointer_->folder().string())
          : "run again to resume";
  if (reason == Reason::drained && comm_.device_is_stuck()) {
    ending_ = Terminated(Reason::failed, "NCCL's abort has hung, so this member has left the job");
  } else if (reason == Reason::stopped && saved) {
    ending_ = Terminated(reason, fmt::format("{}; {}; {}", ending.what(), *saved, how));
  } else if (reason == Reason::stopped) {
    const char* problem = step() > 0 ? "no whole checkpoint was written" : "no step was committed";
    ending_ = Terminated(Reason::failed, fmt::format("{}; {}", ending.what(), problem));
  } else if (saved && (is_in_new_folder_ || reason != Reason::finished)) {
    const bool lacks_saver = said && said->lacks_rank_zero && options_.save_without_rank_zero;
    log::warning(
        "{}{}; {}",
        lacks_saver
            ? "the worker that began as rank 0 is gone, and its script may have saved nothing, so "
            : "",
        *saved, how);
  }
  launcher_.update([&](WorkerStatus& news) {
    news.end = machine_.is_alone() ? reason : latch_.ending().value().reason();
    news.has_last_copy = said && said->save;
    news.has_saved = reason == Reason::stopped && saved;
  });
  const bool ends_job = reason == Reason::stopped || reason == Reason::state_lost ||
                        reason == Reason::mismatch || (reason == Reason::finished && said);
  if (checkpointer_)
    checkpointer_->leave_folder(ends_job && machine_.is_admitted() &&
                                (said || !machine_.is_alone()));
  record_end(*ending_);
}

void Job::Impl::record_end(const Terminated& end) {
  journal_.record(trace::Ended::of(end.reason(), end.what()));
  journal_.flush(std::chrono::seconds(1));
}

}  // namespace regroup
