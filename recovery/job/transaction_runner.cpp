#include "recovery/job/transaction_runner.hpp"

#include <algorithm>
#include <utility>

#include "recovery/state/mirrors.hpp"
#include "src/base/log.hpp"
#include "src/base/units.hpp"

namespace regroup {
namespace {

using namespace protocol;

/// A rank's microbatches of the global batch that starts at `first`. Of M microbatches, each of d
/// data-parallel ranks gets M / d, and the first M % d ranks get one more.
std::vector<MicrobatchId> share_of(MicrobatchId first, int microbatches, const Mesh& mesh,
                                   Rank rank) {
  const Range share = shard_range(microbatches, 1, mesh.dp(), mesh.coordinates(rank).dp);
  std::vector<MicrobatchId> ids;
  for (std::uint64_t i = share.begin; i < share.end; ++i) ids.push_back(first + i);
  if (mesh.shape().ep > 1) ids.resize((microbatches + mesh.dp() - 1) / mesh.dp(), no_microbatch);
  return ids;
}

/// What a rank contributes to a vote. Every rank gets the maximum of each field, so a flag tells
/// whether any rank has set it.
struct Ballot {
  // The position that is voted on. The maxima of a value and of its complement together show
  // whether all ranks gave the same value.
  std::int32_t step;
  std::int32_t not_step;
  std::int32_t stage;
  std::int32_t not_stage;
  std::int32_t yields;                  ///< All ranks must report after this step.
  std::int32_t is_timer_resting;        ///< See StepTimer::is_resting().
  std::int32_t wants_comparison;        ///< See CopyChecker::wants_comparison().
  std::int32_t has_changed_early;       ///< State has changed before the commit point.
  std::int32_t has_written_since_step;  ///< State was written outside a step, after the last one.
  std::int32_t is_unsaved;              ///< The rank has saved no checkpoint of `step`.
  std::int32_t snapshot_readiness;      ///< See MemoryTier::Readiness.
  std::int32_t wants_snapshot;          ///< See Snapshotter::is_wanted_at_yield().
  std::int32_t objects;                 ///< See Auditor::objects().
};

/// Returns the combined ballot. Throws Terminated if the ranks vote on different positions.
Ballot cast(const Group& ranks, Ballot ballot) {
  const std::int32_t own_step = ballot.step;
  ballot.not_step = ~ballot.step;
  ballot.not_stage = ~ballot.stage;
  ranks.all_reduce(Buffer(&ballot, sizeof ballot / sizeof own_step, DataType::int32),
                   ReduceOp::max);
  if (ballot.step == ~ballot.not_step && ballot.stage == ~ballot.not_stage) return ballot;
  throw Terminated(
      Terminated::Reason::mismatch,
      fmt::format("at step {}, ranks disagree on what comes next: their calls of run() "
                  "and once() differ",
                  own_step));
}

}  // namespace

// 1. Compute.

void TransactionRunner::compute(const Body& body) {
  runtime_.latch.check();
  const Kind kind = machine_.transaction().value().kind;
  const bool has_state = declarations_.has_state();
  const std::int64_t committed = runtime_.step();
  attempt_ = {.kind = kind, .has_state = has_state};
  runtime_.failpoints.set_step(committed + 1);
  if (kind != Kind::step && has_state) order_state_after_operations();  // Those of a publish.
  if (kind == Kind::opening && has_state) check_opening();
  if (kind == Kind::closing && has_state) {
    // A rank that has more steps to run is waiting in a vote, and would never join the collectives
    // below. This extra ballot meets that vote with a stage that no vote has, and so shows the
    // mismatch.
    cast(runtime_.vote_group, {.step = static_cast<std::int32_t>(committed), .stage = -1});
    checker_.check_closing(committed);
    saver_.save_at_closing();
  }
  if (kind == Kind::step && committed == 0) saver_.snapshots().before_first_step();
  if (kind == Kind::step) return run_step(body);
  if (kind == Kind::section) run_body(body);
  if (machine_.task() == Task::compute) vote();
}

/// Throws UsageError on every rank unless the writes that WriteTracker has adopted are the same on
/// all ranks, and will last.
void TransactionRunner::check_opening() {
  checker_.check_opening();

  // The next publish overwrites derived memory. A write to that memory lasts only if a hook has
  // carried it over into the state that the memory derives from. Publishing now shows whether it
  // has.
  const std::optional<std::uint64_t> written = writes_.written_derived();
  if (!reduce_flag(runtime_.state_group, written.has_value(), ReduceOp::max)) return;
  run_publish_hooks();
  writes_.forget_written_derived();
  const bool is_lost = written && written != table_.derived_digest();
  const char* mistake =
      reduce_flag(runtime_.group("dp-cp"), is_lost, ReduceOp::min)
          ? "the program has written derived memory, such as a sharded optimizer's parameters, "
            "outside a step, and the next publish would undo that. Write it before the first run()"
          : "derived memory, such as a sharded optimizer's parameters, has changed outside a step. "
            "Either the program has written it on some ranks only, as in `if rank == 0: load()`, "
            "and must write it alike on all; or memory is damaged";
  checker_.refuse_together(is_lost ? mistake : "");
}

void TransactionRunner::begin_step() {
  declarations_.verify_counters();
  const Batching& batching = declarations_.batching();
  const std::int64_t committed = runtime_.step();
  const std::int64_t consumed = declarations_.counters().consumed;
  const int microbatches = batching.ramp ? batching.ramp(consumed) : batching.microbatches;
  require(microbatches >= 1 && microbatches <= batching.microbatches,
          "the batch-size ramp gives {} microbatches, not 1 to {}", microbatches,
          batching.microbatches);
  attempt_.first_microbatch = consumed;
  attempt_.step.global_microbatches = microbatches;
  auditor_.begin_step(committed + 1, {consumed, consumed + microbatches});
  begin_run();
  const auto share = static_cast<int>(std::ranges::count_if(
      attempt_.step.microbatches, [](MicrobatchId id) { return id != no_microbatch; }));
  timer_.begin_attempt({runtime_.generation, committed + 1, share});
  runtime_.step_watch.begin_step();

  const std::string disputed = checker_.check_before_step(committed);
  if (disputed.empty()) return saver_.snapshots().after_comparison();
  // No copy can be trusted, so the job goes back to the last comparison, at which all agreed.
  machine_.request_roll_back(committed - runtime_.options.compare_every);
  runtime_.latch.raise(
      {Cause::memory, runtime_.generation, MemberId::none, -1,
       fmt::format("the copies of {} disagree, and none can be blamed", disputed)});
  runtime_.latch.check();
}

/// Prepares for one call of a step's body.
void TransactionRunner::begin_run() {
  const int microbatches = attempt_.step.global_microbatches;
  auditor_.begin_run();
  attempt_.commit_failure = nullptr;
  attempt_.step = {.number = runtime_.step() + 1,
                   .global_microbatches = microbatches,
                   .seed = declarations_.batching().seed,
                   .microbatches = share_of(attempt_.first_microbatch, microbatches,
                                            session_.mesh(), auditor_.owner_of_share()),
                   .commit = [this] { commit_in_body(); },
                   .auditor = &auditor_};
  runtime_.journal.begin_step(attempt_.step.number);
}

/// Calls the body through its vote, and again for as long as the Auditor asks for replays.
void TransactionRunner::run_step(const Body& body) {
  for (begin_step();; begin_run()) {
    try {
      run_body(body);
      if (machine_.task() == Task::compute) vote();
      return;
    } catch (const StepAborted&) {
      if (!auditor_.wants_another_run()) throw;
    }
    timer_.end_attempt();
    drain_device();
    declarations_.restore_state();
    run_publish_hooks();  // As after a recovery, which the program cannot tell this from.
  }
}

/// If the body has called Step::commit(), the machine is past Task::compute when this returns.
void TransactionRunner::run_body(const Body& body) {
  try {
    Step step(attempt_.step);
    runtime_.state_lock.unlock();
    if (attempt_.kind == Kind::step && !step.replaying()) runtime_.failpoints.hit(Point::compute);
    body(step);
    runtime_.state_lock.lock();
  } catch (...) {
    runtime_.state_lock.lock();
    if (is_update_cut_short()) return;
    if (attempt_.step.committed) fail_after_commit();
    if (!attempt_.commit_failure) throw;
  }
  if (!attempt_.commit_failure) return;

  // Step::commit() has thrown. That exception counts, even if the body has swallowed or replaced
  // it.
  try {
    std::rethrow_exception(attempt_.commit_failure);
  } catch (const StepAborted&) {
    const bool is_decided = machine_.task() != Task::compute;
    if (!is_decided) throw;
  }
}

// 2. Vote.

/// Implements Step::commit(). After a fault, a member that has voted may still have to apply its
/// update, which is the rest of the body. So the body must not unwind until the job has decided.
void TransactionRunner::commit_in_body() {
  if (attempt_.commit_failure) std::rethrow_exception(attempt_.commit_failure);
  if (attempt_.step.committed) return;
  runtime_.state_lock.lock();
  try {
    bool in_recovery = false;
    try {
      vote();
    } catch (const StepAborted& aborted) {
      if (!machine_.is_in_doubt()) throw;
      in_recovery = await_verdict_(aborted);
      if (machine_.task() != Task::update) throw;
    }
    begin_update(in_recovery);
  } catch (...) {
    attempt_.commit_failure = std::current_exception();
    throw;
  }
  // update() or fail_after_commit() lifts this again.
  if (!declarations_.updates_communicate()) runtime_.comm.forbid(in_an_update);
}

void TransactionRunner::vote() {
  const Position target = machine_.transaction().value().target;
  require(attempt_.kind != Kind::step || !declarations_.is_retired(),
          "state or a publish hook was destroyed during step {}", target.step);
  const bool is_step = attempt_.kind == Kind::step;
  if (is_step) auditor_.before_vote();
  timer_.end_phase();
  runtime_.failpoints.hit(Point::vote);
  attempt_.has_state = attempt_.has_state && !declarations_.is_retired();
  if (attempt_.has_state && attempt_.kind != Kind::opening) {
    order_state_after_operations();
    table_.start_verifying();
  }
  drain_device();
  StateTable::Change change;
  if (attempt_.has_state) {
    exchange_mirrors(table_, runtime_.state_group);
    table_.raise_damage();
    if (attempt_.kind != Kind::opening) change = table_.finish_verifying();
  }
  runtime_.latch.check();

  Ballot own{.step = static_cast<std::int32_t>(target.step),
             .stage = static_cast<std::int32_t>(target.stage()),
             .yields = session_.client().yield_requested() || session_.is_leaving(),
             .is_timer_resting = timer_.is_resting(),
             .wants_comparison = checker_.wants_comparison(),
             .has_changed_early = !change.name.empty(),
             .has_written_since_step = writes_.last_write() > Position{target.step},
             .is_unsaved = saver_.saved_step() != target.step,
             .snapshot_readiness = saver_.snapshots().readiness(),
             .wants_snapshot = saver_.snapshots().is_wanted_at_yield(),
             .objects = is_step && auditor_.objects()};
  machine_.enter_vote();
  Ballot ballot = cast(runtime_.vote_group, own);
  if (ballot.has_changed_early) fail_early_write(change, target);
  if (ballot.objects) {
    // A rank whose vote a fault cuts short may still have to apply its update, so it must know
    // beforehand whether the step is skipped. The ranks settle that first, and then vote again.
    machine_.withdraw_vote();
    auditor_.examine();
    own.objects = 0;
    machine_.enter_vote();
    ballot = cast(runtime_.vote_group, own);
  }
  timer_.time_next_step(!ballot.is_timer_resting);
  attempt_.compare_next = ballot.wants_comparison;
  attempt_.is_unsaved = ballot.has_written_since_step || ballot.is_unsaved;
  attempt_.snapshot_readiness = ballot.snapshot_readiness;
  attempt_.wants_snapshot = ballot.wants_snapshot;
  if (ballot.has_written_since_step) writes_.note_peer_writes();
  machine_.pass_vote(ballot.yields);
  timer_.end_phase();
}

/// Some rank has found that state in the program's memory changed before the commit point, so no
/// rank passes the vote. `change` is that state if this member is such a rank. Throws
/// UsageError if the program has written the state, and otherwise StepAborted, so that a recovery
/// repairs it.
void TransactionRunner::fail_early_write(const StateTable::Change& change, Position target) {
  const bool is_everywhere = checker_.check_early_write(change, target);
  if (change.name.empty()) {
    runtime_.state_group.barrier();  // The damaged rank stays away, and its fault ends this wait.
  } else {
    const std::string damage = table_.take_damage();
    const std::string when = target.section == 0 ? "before the commit point" : "in a section";
    session_.abort(Cause::memory,
                   (damage.empty() ? quote(change.name) : damage) +
                       (is_everywhere ? ", unless the program has written it " + when : ""));
  }
  runtime_.latch.check();
  std::abort();  // Not reached: a tripped latch throws.
}

// 3. Update.

void TransactionRunner::update(bool in_recovery) {
  const bool is_step = attempt_.kind == Kind::step;
  if (declarations_.updates_communicate() && attempt_.step.committed) try {
      drain_device();
    } catch (const StepAborted&) {
      log::debug("a fault has come during the update of step {}", attempt_.step.number);
    }
  if (is_update_cut_short()) {
    machine_.request_roll_back(runtime_.step());
    runtime_.journal.discard_step();
    table_.end_update(false);
    return machine_.done();
  }
  if (attempt_.kind == Kind::opening) writes_.confirm_opening();
  if (attempt_.has_state) commit_mirrors(table_);
  if (is_step || attempt_.kind == Kind::section) {
    const std::optional<std::uint64_t> before = is_step ? std::nullopt : table_.digest();
    if (!attempt_.step.committed) begin_update(in_recovery);
    run_pending_updates();
    run_as_update([&] {
      declarations_.after_update.run();
      auto& counters = declarations_.counters();
      if (is_step) counters = {counters.consumed + attempt_.step.global_microbatches};
      if (is_step) auditor_.commit_step();
      table_.end_update(is_step);
      if (!attempt_.step.commits.empty()) table_.drain();  // The hooks may look at the results.
    });
    if (attempt_.has_state) extrapolate_mirrors(table_);
    if (!is_step) writes_.note_writes(before, machine_.transaction().value().target);
  }
  if (is_step) checker_.note_step(attempt_.compare_next);
  machine_.done();
  session_.note_position();

  declarations_.run_deferring_failure("in a commit hook", [&] {
    for (const auto& hook : std::exchange(attempt_.step.commits, {})) hook();
  });
  runtime_.journal.commit_step();
  if (is_step) runtime_.failpoints.hit(Point::commit);
  timer_.end_phase();
}

/// Whether a fault has come since the vote, in a body that may communicate after it. The operations
/// of that body may then have failed, or on a device have left garbage.
bool TransactionRunner::is_update_cut_short() const {
  return declarations_.updates_communicate() && attempt_.step.committed &&
         runtime_.latch.tripped() && !runtime_.latch.ending();
}

void TransactionRunner::refuse_torn_state() {
  if (!machine_.distrusts_state()) return;
  session_.abort(Cause::application, "a fault has cut its update short");
  runtime_.latch.check();
}

void TransactionRunner::begin_update(bool in_recovery) {
  // State was verified before the vote, but the wait for a decision may have been long.
  if (in_recovery) table_.verify_in_place();
  if (attempt_.kind == Kind::step) runtime_.failpoints.hit(Point::update);
  attempt_.step.committed = true;
  table_.begin_update();
  run_pending_updates();
}

void TransactionRunner::run_pending_updates() {
  if (attempt_.kind == Kind::step && auditor_.drops_updates()) return;
  run_as_update([&] {
    // This loops by index, because an update may add another.
    for (std::size_t& next = attempt_.next_update; next < attempt_.step.updates.size();) {
      std::exchange(attempt_.step.updates[next++], nullptr)();
    }
  });
}

/// Peers rely on every survivor to finish an update. So if `work` throws, this member must end.
void TransactionRunner::run_as_update(const std::function<void()>& work) {
  const NoOperations local(runtime_.comm, in_an_update);
  try {
    work();
  } catch (...) {
    throw report_torn(
        fmt::format("the program threw {}: {}", in_an_update, describe_current_exception()));
  }
}

/// Handles an exception that the body has thrown after its commit point. The other members commit
/// the step, and this member ends. An exception of the program's own still reaches the caller.
void TransactionRunner::fail_after_commit() {
  runtime_.comm.forbid(nullptr);
  const Terminated torn =
      report_torn(fmt::format("the program threw after the commit point of step {}: {}",
                              attempt_.step.number, describe_current_exception()));
  try {
    throw;
  } catch (const StepAborted&) {
    throw Terminated(torn);
  } catch (const Terminated&) {
    throw;
  } catch (...) {
    termination_.note_end(torn);
    throw;
  }
}

/// This member's state may be torn between two steps, so it must never be retried, donated or
/// saved. Tells the coordinator so, and returns the member's ending.
Terminated TransactionRunner::report_torn(const std::string& why) {
  termination_.mark_torn();
  session_.client().send(
      ProgramFailure{ProgramFailure::Site::update, truncate_reason(why), runtime_.step()});
  return {Terminated::Reason::failed, why};
}

// 4. Publish.

void TransactionRunner::publish() {
  const Attempt attempt = std::exchange(attempt_, {});
  refuse_torn_state();
  if (attempt.kind == Kind::opening) {
    if (attempt.has_state && attempt.is_unsaved) saver_.save_at_opening();
    if (attempt.has_state) saver_.snapshots().after_opening(attempt.snapshot_readiness);
    return machine_.done();
  }
  if (attempt.kind == Kind::step) {
    require(!declarations_.is_retired(), "state or a publish hook was destroyed during step {}",
            runtime_.step());
    refresh_mirrors(table_, runtime_.state_group);
  }
  runtime_.step_watch.end_step();
  if (machine_.yields()) {
    if (attempt.wants_snapshot) saver_.snapshots().take_now(machine_.position());
    runtime_.comm.keep_communicators();
    session_.suspend("the job regroups at a step boundary");  // The recovery will publish.
  } else {
    run_publish_hooks(/*waits=*/attempt.kind != Kind::step || saver_.is_due());
    timer_.end_phase();
    if (attempt.kind == Kind::step && saver_.is_due()) saver_.save(session_.view());
    if (attempt.kind == Kind::step) {
      saver_.snapshots().after_step(attempt.snapshot_readiness, auditor_.step_to_keep(),
                                    attempt.compare_next);
    }
  }
  timer_.end_attempt();
  machine_.done();
}

void TransactionRunner::run_publish_hooks(bool waits) {
  runtime_.failpoints.hit(Point::publish);
  // The update skips damaged ranges. They must be repaired before anything is derived from them.
  table_.raise_damage();
  table_.publish([&]() -> DeviceChecksums::Order {
    declarations_.on_publish.run();
    CommContext& comm = runtime_.comm;
    if (waits || table_.has_pinned_memory()) {
      drain_device();
    } else if (comm.has_detached_operations()) {
      return [&comm](CudaStream stream) { comm.order_after_operations(stream); };
    } else {
      order_state_after_operations();
    }
    return nullptr;
  });
}

/// Checksums that are queued from now on see what the operations under way write.
void TransactionRunner::order_state_after_operations() {
  if (!runtime_.comm.uses_device()) return;
  for (const CudaStream stream : table_.streams()) runtime_.comm.order_after_operations(stream);
}

void TransactionRunner::drain_device() {
  const Stopwatch::Pause pause(timer_.stopwatch().get());
  runtime_.comm.drain();
  table_.drain();
}

// After a fault.

bool TransactionRunner::undo() {
  if (!machine_.transaction()) return false;
  runtime_.journal.discard_step();
  runtime_.comm.exchanges().close();
  forget_attempt();
  return table_.restore();
}

}  // namespace regroup
