#include "recovery/job/recovery_runner.hpp"

#include <utility>

#include "recovery/state/mirrors.hpp"
#include "recovery/state/transfer.hpp"
#include "src/base/log.hpp"
#include "src/health/resources.hpp"

namespace regroup {

using namespace protocol;

// 1. Stop: every operation fails, and lets go of the caller's buffers.

void RecoveryRunner::stop_operations() {
  if (const auto ending = latch_.ending()) throw Terminated(*ending);
  const bool is_first = !under_way_;
  if (is_first) {
    under_way_ = {{.fault = latch_.fault().value_or(Fault{}),
                   .previous_world_size = session_.mesh().world()}};
    if (machine_.is_admitted()) runtime_.record_phase(trace::Phase::stop);
  }
  runtime_.comm.quiesce();
  saver_.interrupt();
  if (runtime_.comm.device_is_stuck()) session_.request_leave();
  if (!is_first) return;
  device_.note_fault(under_way_->result.fault);
  declarations_.run_deferring_failure(
      "in a recovery hook", [&] { declarations_.before_recovery.run(under_way_->result.fault); });
}

// 2. Agree: all members report. The coordinator's decision names the new view, and the position
// that all of them commit.

/// From its report on, a member keeps its pending update, and applies it only when it is told to.
void RecoveryRunner::report() {
  runtime_.step_watch.end_step();
  try {
    if (await_decision()) return;
  } catch (const Terminated& ending) {
    // The coordinator may have stopped the job with no decision, and told each member to save by
    // itself. That is handled like a lost coordinator, since this member may have to follow a peer
    // that has passed the vote.
    const std::optional<End> end = session_.client().end();
    const bool saves = end && end->save && end->reason == Terminated::Reason::stopped;
    if (!saves || !machine_.is_admitted() || termination_.is_torn()) throw;
    // The member that the job waited for may still be between calls, where it saves the state from
    // before the opening. Unless this member has voted on the opening, it goes back there too.
    if (writes_.can_undo_opening() && !machine_.is_in_doubt()) {
      table_.put_back_saved();
      machine_.undo_opening();
    }
    return termination_.lose_coordinator(ending.what());
  }
  termination_.lose_coordinator(to_string(latch_.fault().value_or(Fault{})) +
                                "; the coordinator is gone or silent");
}

/// Returns false if no coordinator answers.
bool RecoveryRunner::await_decision() {
  stop_operations();
  if (machine_.is_admitted()) runtime_.record_phase(trace::Phase::agree);
  runtime_.failpoints.hit(Point::report);
  find_damage();
  session_.send_report(make_report());
  while (std::optional<CoordinatorMessage> message = session_.await_message()) {
    if (auto* decision = std::get_if<Decision>(&*message)) {
      if (!std::exchange(under_way_->is_explained, true))
        under_way_->result.fault = decision->fault;
      if (decision->undoes_opening && writes_.can_undo_opening()) table_.put_back_saved();
      machine_.decide(std::move(*decision), runtime_.member);
      return true;
    }
    if (const auto* offer = std::get_if<Offer>(&*message)) {
      abandon();  // The member reports again from the call that holds the offer's position.
      session_.accept(*offer);
      return true;
    }
  }
  return false;
}

/// Damage must be known before the report, or the plan might use a bad copy as a source.
void RecoveryRunner::find_damage() {
  const std::optional<Fault> fault = latch_.fault();
  const bool is_own = fault && fault->member == runtime_.member;
  if (is_own && (fault->cause == Cause::memory || fault->cause == Cause::device)) {
    table_.verify_all();
  }
  if (const std::string damage = table_.take_damage(); !damage.empty()) {
    log::warning("rank {} has damaged memory: {}", runtime_.rank.load(), damage);
  }
}

Report RecoveryRunner::make_report() const {
  Report report = machine_.report(runtime_.generation);
  report.declaration = declarations_.declaration();
  report.leaving = session_.is_leaving();
  report.retired = report.retired || declarations_.is_retired();
  report.needs_full_size = needs_full_size_;
  report.uses_device = runtime_.comm.uses_device();
  if (!machine_.is_admitted()) return report;

  session_.add_fault(report);
  if (declarations_.is_frozen()) report.holdings = table_.holdings();
  report.world_limit = declarations_.world_limit();
  report.least_restart_size = declarations_.least_restart_size();
  report.has_snapshot = saver_.snapshots().has_current();
  report.can_undo_opening = writes_.can_undo_opening();
  return report;
}

/// Follows the commit rule when this member has no update to apply. If a survivor has committed the
/// transaction that this member has voted on, the machine asks for TransactionRunner::update()
/// instead.
void RecoveryRunner::discard() {
  const std::optional<Decision>& decision = machine_.decision();
  // In a recovery that repairs or loads, the restore hooks run later, once the state is whole.
  if (transactions_.undo() && (!decision || decision->action == Decision::Action::close)) {
    declarations_.run_restore_hooks();
  }
  if (machine_.is_stale()) {
    table_.drop_ranges();
    runtime_.failpoints.set_step(runtime_.step() + 1);
    loader_.note_state_replaced();
  }
  machine_.done();
}

// 3. Rebuild: groups move to the new view.

void RecoveryRunner::rebuild() {
  const Decision& decision = machine_.decision().value();
  const bool moves_state = decision.action != Decision::Action::close;
  runtime_.failpoints.hit(Point::decided);
  runtime_.record_phase(trace::Phase::rebuild);
  // UCX reports a socket that it cannot open as a broken link, for which the peer might be evicted.
  // So after a link fault, a member that is short of descriptors ends itself. It asks for several,
  // as UCX has closed some since. The coordinator's fault is used, and not this member's own, so
  // that a link which a peer's death has broken does not count.
  if (decision.fault.cause == Cause::link) require_descriptors(16, "to reach its peers");
  saver_.snapshots().note_view(session_.view(), decision.view);
  session_.install(decision.view, saver_.checkpointer(), moves_state);
  declarations_.warn_of_host_loss_risk();
  saver_.set_saved_step(-1);  // A lost rank may have left a hole in the last checkpoint.
  is_checkpoint_requested_ =
      machine_.has_rank() && (is_checkpoint_requested_ || decision.checkpoint);
  transactions_.note_recovery();
  writes_.forget_written_derived();
  if (moves_state) writes_.confirm_opening();

  runtime_.record_phase(trace::Phase::repair);
  if (decision.stranded) {
    session_.suspend("the ranks that are left do not fill the mesh");
    runtime_.comm.quiesce();
  } else if (decision.reload) {
    table_.drop_ranges();
    if (!decision.reload->may_start_afresh) under_way_.value().result.rolled_back = true;
  }
  machine_.done();
  if (decision.reload && moves_state) device_.before_reload(decision);
}

// 4. Repair: missing state comes from peers. If it must come from a checkpoint, StateLoader::load()
// takes the place of this stage.

/// A member drops a range that it no longer needs only after the barrier, when all new copies are
/// whole. A second fault therefore finds more copies than the first did, and never fewer.
void RecoveryRunner::repair() {
  transactions_.refuse_torn_state();
  latch_.check();  // A decision that is cut short has no transfers, and has tripped the latch.
  const View& view = session_.view();
  table_.lay_out(view, view.index_of(runtime_.member).value(), runtime_.options.replicas);
  // Damage that was found after the report, as by a roll-forward, makes the plan out of date.
  table_.raise_damage();
  const Decision& decision = machine_.decision().value();
  const bool holds_state = view.peer(runtime_.repair_group.rank()).since != view.generation;
  device_.around_repair(decision, holds_state, [&](const auto& route, const auto& before_barrier) {
    under_way_.value().result.bytes_received +=
        transfer_state(table_, decision.transfers, view, runtime_.repair_group, latch_, route);
    if (machine_.has_rank()) declarations_.restore_state();
    table_.raise_damage();  // Memory that was not restored must not replace the sound mirrors.
    exchange_mirrors(table_, runtime_.state_group);
    commit_mirrors(table_);
    before_barrier();
    runtime_.failpoints.hit(Point::repaired);
    saver_.weights().share_in_barrier(runtime_.repair_group);
  });
  table_.settle();
  Checkpointer* checkpointer = saver_.checkpointer();
  if (checkpointer && machine_.has_rank()) checkpointer->reserve(saver_.holder(view));
  machine_.done();
}

// 5. Resume: what derives from the state is published again.

void RecoveryRunner::resume() {
  const Decision& decision = machine_.decision().value();
  if (!machine_.has_rank()) return stand_by();
  runtime_.record_phase(trace::Phase::resume);
  const Generation generation = runtime_.generation;
  const std::int64_t step = runtime_.step();
  if (machine_.holds_state()) {
    transactions_.run_publish_hooks();
    const bool is_wanted = is_checkpoint_requested_ || (saver_.is_due() && !decision.reload);
    // In Job::recover() the program may be halfway through its writes between two calls.
    const bool is_consistent = machine_.activity() != Activity::raw;
    if (saver_.agree_on_saving(is_wanted, step > 0 && is_consistent)) {
      saver_.save(session_.view());
      is_checkpoint_requested_ = false;
    }
  }
  if (runtime_.rank == 0) session_.client().send(Resumed{generation, step});
  machine_.done();
  if (machine_.task() == MemberMachine::Task::report) return session_.suspend("the job is paused");

  const UnderWay done = std::exchange(under_way_, std::nullopt).value();
  termination_.note_recovered();
  last_ = done.result;
  last_.generation = generation;
  last_.world_size = session_.mesh().world();
  last_.step = step;
  last_.duration = std::chrono::steady_clock::now() - done.began;
  runtime_.journal.record(trace::Recovered{generation, step, last_.bytes_received});
  declarations_.run_deferring_failure("in a recovery hook",
                                      [&] { declarations_.after_recovery.run(last_); });
}

/// The member was only a donor in this recovery. It reports again as a spare.
void RecoveryRunner::stand_by() {
  runtime_.record_phase(trace::Phase::standby);
  log::info("member {} has no rank in generation {}, and {}",
            static_cast<std::uint32_t>(runtime_.member.load()), runtime_.generation.load(),
            session_.is_leaving() ? "leaves" : "stands by");
  table_.drop_ranges();
  session_.suspend("this member is a spare");
  machine_.done();
}

}  // namespace regroup
