// From a fault to the next step: stop, agree, rebuild, repair, resume.

#include <utility>

#include "recovery/job/job_impl.hpp"
#include "recovery/state/mirrors.hpp"
#include "recovery/state/transfer.hpp"
#include "src/base/log.hpp"

namespace regroup {

using namespace protocol;

// 1. Stop: every operation fails, and lets go of the caller's buffers.

void Job::Impl::stop_operations() {
  if (const auto ending = latch_.ending()) throw Terminated(*ending);
  const bool is_first = !recovery_;
  if (is_first) {
    recovery_ = {{.fault = latch_.fault().value_or(Fault{}), .previous_world_size = mesh_.world()}};
    if (machine_.is_admitted()) enter(trace::Phase::stop);
  }
  comm_.quiesce();
  if (comm_.device_is_stuck()) request_leave();
  if (is_first) {
    run_hooks("in a recovery hook", [&] { before_recovery.run(recovery_->result.fault); });
  }
}

// 2. Agree: all report. The decision names the members, and the position that all commit.

/// From its report on, a member keeps its update and does not apply it until it is told to.
void Job::Impl::report() {
  step_watch_.end_step();
  try {
    if (await_decision()) return;
  } catch (const Terminated& ending) {
    // A member that saves by itself may have to follow a peer past its vote.
    const std::optional<End> said = client_->end();
    const bool saves = said && said->save && said->reason == Terminated::Reason::stopped;
    if (!saves || !machine_.is_admitted() || is_torn_) throw;
    // Until it has voted, the member that could not come may still be between calls.
    if (can_undo_opening_ && !machine_.is_in_doubt()) {
      table_.put_back_saved();
      machine_.undo_opening();
    }
    return lose_coordinator(ending.what());
  }
  lose_coordinator(to_string(latch_.fault().value_or(Fault{})) +
                   "; the coordinator is gone or silent");
}

/// False if no coordinator answers.
bool Job::Impl::await_decision() {
  stop_operations();
  if (machine_.is_admitted()) enter(trace::Phase::agree);
  reach(Point::report);
  survey_damage();
  client_->send(make_report());
  at_boundary_ = false;
  while (std::optional<CoordinatorMessage> order = await_order()) {
    if (auto* decision = std::get_if<Decision>(&*order)) {
      if (!std::exchange(recovery_->is_explained, true)) recovery_->result.fault = decision->fault;
      if (decision->undoes_opening && can_undo_opening_) table_.put_back_saved();
      machine_.decide(std::move(*decision), member_);
      return true;
    }
    if (const auto* offer = std::get_if<Offer>(&*order)) {
      recovery_.reset();  // It begins again in a later call.
      accept(*offer);
      return true;
    }
  }
  return false;
}

Report Job::Impl::make_report() const {
  Report report = machine_.report(generation_);
  report.declaration = declaration_;
  report.leaving = leaving();
  report.retired = report.retired || retired();
  report.needs_full_size = needs_full_size_;
  if (!machine_.is_admitted()) return report;

  const std::optional<Fault> fault = latch_.fault();
  if (fault && !(at_boundary_ && fault->cause == Cause::membership)) report.fault = fault;
  if (has_timed_out()) report.stall = comm_.stall();
  if (declaration_.complete) report.holdings = table_.holdings();
  report.world_limit = world_limit_;
  report.can_undo_opening = can_undo_opening_;
  return report;
}

void Job::Impl::discard() {
  const std::optional<Decision>& decision = machine_.decision();
  const bool is_undone = machine_.transaction() && undo_transaction();
  // In any other recovery the hooks run later, once the state is whole.
  if (is_undone && (!decision || decision->action == Decision::Action::close)) {
    run_restore_hooks();
  }
  if (machine_.is_stale()) {
    table_.drop_ranges();
    current_step_ = step() + 1;
    has_state_since_ = machine_.position();
  }
  machine_.done();
}

// 3. Rebuild: groups move to the new view.

void Job::Impl::rebuild() {
  const Decision& decision = machine_.decision().value();
  reach(Point::decided);
  enter(trace::Phase::rebuild);
  survey_descriptors(decision.fault);
  install(decision.view);
  if (decision.action != Decision::Action::close) state_view_ = view_;
  saved_step_ = -1;  // A lost rank may have left a hole in that checkpoint.
  checkpoint_wanted_ = machine_.has_rank() && (checkpoint_wanted_ || decision.checkpoint);
  checker_.note_recovery(machine_.is_stale());
  written_derived_.reset();
  if (decision.action != Decision::Action::close) confirm_opening();

  enter(trace::Phase::repair);
  if (decision.stranded) {
    halt("the ranks that are left do not fill the mesh");
    comm_.quiesce();
  } else if (decision.reload) {
    table_.drop_ranges();
    if (!decision.reload->may_start_afresh) recovery_.value().result.rolled_back = true;
  }
  machine_.done();
}

// 4. Repair: missing state comes from peers. If it comes from a checkpoint, load() stands here.

/// A range is given up only when all have agreed that the new pieces are whole. Until then a second
/// fault finds more copies than before, never fewer.
void Job::Impl::repair() {
  latch_.check();  // A decision that is cut short has no transfers.
  table_.lay_out(view_, view_.index_of(member_).value(), options_.replicas);
  raise_damage();  // Found since the report, as by a roll-forward: the plan is out of date.
  recovery_.value().result.bytes_received +=
      transfer_state(table_, machine_.decision().value().transfers, view_, repair_group_, latch_);
  if (machine_.has_rank()) restore();
  exchange_mirrors(table_, state_group_);
  commit_mirrors(table_);
  reach(Point::repaired);
  repair_group_.barrier();
  table_.settle();
  if (checkpointer_ && machine_.has_rank()) checkpointer_->reserve(holder(view_));
  machine_.done();
}

// 5. Resume: what derives from the state is published again.

void Job::Impl::resume() {
  const Decision& decision = machine_.decision().value();
  if (!machine_.has_rank()) return stand_by();
  enter(trace::Phase::resume);
  if (machine_.holds_state()) {
    publish();
    const bool is_due = checkpoint_is_due() && !decision.reload;
    // In recover() the program may be halfway through its writes between two calls.
    const bool is_in_call = machine_.activity() != Activity::raw;
    if (checkpointer_ && step() > 0 && is_in_call && (checkpoint_wanted_ || is_due)) {
      save_checkpoint(view_);
      checkpoint_wanted_ = false;
    }
  }
  if (rank_ == 0) client_->send(Resumed{generation_, step()});
  machine_.done();
  if (machine_.task() == Task::report) return halt("the job is paused");

  const RecoveryUnderWay done = std::exchange(recovery_, std::nullopt).value();
  last_recovery_ = done.result;
  last_recovery_.generation = generation_;
  last_recovery_.world_size = mesh_.world();
  last_recovery_.step = step();
  last_recovery_.duration = std::chrono::steady_clock::now() - done.began;
  journal_.record(trace::Recovered{generation_, step(), last_recovery_.bytes_received});
  run_hooks("in a recovery hook", [&] { after_recovery.run(last_recovery_); });
}

void Job::Impl::stand_by() {
  enter(trace::Phase::standby);
  log::info("member {} has no rank in generation {}, and {}",
            static_cast<std::uint32_t>(member_.load()), generation_.load(),
            leaving() ? "leaves" : "stands by");
  table_.drop_ranges();
  halt("this member is a spare");
  machine_.done();
}

}  // namespace regroup
