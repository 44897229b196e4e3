#include "recovery/protocol/member/member.hpp"

#include <algorithm>
#include <utility>

#include "src/base/check.hpp"

namespace regroup::protocol {

using Reason = Terminated::Reason;

bool MemberMachine::is_in_doubt() const noexcept {
  if (!transaction_ || !transaction_->voted) return false;
  return task_ == Task::vote || task_ == Task::report || task_ == Task::save ||
         task_ == Task::watch;
}

Report MemberMachine::report(Generation generation) const {
  Report report{.generation = generation, .activity = activity_, .retired = is_closed()};
  if (!is_admitted()) return report;
  report.progress = Progress{position_};
  if (transaction_ && transaction_->voted) report.progress->voted = transaction_->target;
  report.reloading = lifecycle_ == Lifecycle::loading;
  report.roll_back_to = roll_back_to_;
  return report;
}

// Calls.

void MemberMachine::begin_run(std::int64_t last_step) {
  begin(Activity::stepping, std::max(program_, Position{last_step}).after_section());
}

void MemberMachine::replan(bool is_section, Position last) {
  REGROUP_CHECK(task_ == Task::compute && activity_ == Activity::stepping);
  call_end_ = std::max(program_, last).after_section();
  transaction_.reset();
  advance();
  if (is_section && transaction_ && transaction_->kind == Transaction::Kind::step) {
    transaction_ = {Transaction::Kind::section, position_.after_section()};
  }
}

void MemberMachine::begin_section() { begin(Activity::section, program_.after_section()); }

void MemberMachine::begin_recovery(Activity activity) { begin(activity, std::nullopt); }

void MemberMachine::begin_stop() {
  REGROUP_CHECK(task_ == Task::none);
  activity_ = Activity::raw;
  call_end_.reset();
  interrupt();
}

void MemberMachine::begin(Activity activity, std::optional<Position> end) {
  REGROUP_CHECK(task_ == Task::none);
  activity_ = activity;
  call_end_ = end;
  if (lifecycle_ == Lifecycle::catching_up) {
    // The member catches up in every call that ends at the job's step, and not only in the call
    // that holds the job's position. That is because a program may save its result after its last
    // run, while the others are in a final section.
    const bool is_long_past = end && position_.step > end->step;
    task_ = is_long_past ? Task::none : Task::catch_up;
    if (is_long_past) program_ = *end;
  } else if (lifecycle_ == Lifecycle::training || is_closed()) {
    task_ = Task::adopt;
  } else if (!end) {
    interrupt();
  } else {
    advance();
  }
}

void MemberMachine::abandon_call() {
  transaction_.reset();
  decision_.reset();
  task_ = Task::none;
}

/// Picks the call's next task, outside a recovery.
void MemberMachine::advance() {
  const bool is_run = activity_ == Activity::stepping;
  if (is_alone_) {
    task_ = Task::save;
  } else if (is_run && lifecycle_ == Lifecycle::loading) {
    task_ = Task::load;
  } else if (position_ >= call_end_.value() && (is_admitted() || !is_run)) {
    // A newcomer fetches the job's state in its first run, even if it then skips that run, because
    // a program may read its state to decide which calls to make.
    leave_call();
  } else if (!is_admitted()) {
    task_ = Task::report;
  } else if (is_run && is_closed()) {
    end(Reason::stopped, "other ranks have ended their programs, but this one has steps to run");
    ending_.save = true;
  } else if (program_.step > 0 && position_ < program_.opening()) {
    end(Reason::failed, "the job has gone back to a call that this member is past");
  } else {
    begin_transaction();
  }
}

void MemberMachine::begin_transaction() {
  using Kind = Transaction::Kind;
  if (opening_is_due_) {
    transaction_ = {Kind::opening, position_};
  } else if (activity_ == Activity::section) {
    transaction_ = {Kind::section, position_.after_section()};
  } else if (position_.step < call_end_.value().step) {
    transaction_ = {Kind::step, position_.after_step()};
  } else {
    transaction_ = {Kind::closing, position_.after_section()};
  }
  task_ = Task::compute;
}

void MemberMachine::leave_call() {
  if (lifecycle_ == Lifecycle::training && position_ > call_end_) {
    lifecycle_ = Lifecycle::catching_up;
  }
  must_leave_call_ = false;
  program_ = call_end_.value();
  task_ = Task::none;
}

// The outcomes of tasks.

void MemberMachine::done() {
  switch (task_) {
    case Task::adopt:
      // Writes between calls get a position of their own. Before the first step they need none,
      // because any fault then starts the job afresh from the program's memory.
      if (position_ == program_ && position_.step > 0) {
        position_ = position_.opening();
        opening_is_due_ = true;
      }
      return call_end_ || is_alone_ ? advance() : interrupt();
    case Task::update: {
      const Transaction transaction = std::exchange(transaction_, std::nullopt).value();
      position_ = transaction.target;
      opening_is_due_ = false;
      if (decision_ || is_alone_ || must_leave_call_) return after_verdict();
      if (transaction.kind > Transaction::Kind::step) return advance();
      task_ = Task::publish;
      return;
    }
    case Task::publish: return std::exchange(yields_, false) ? interrupt() : advance();
    case Task::discard: transaction_.reset(); return after_verdict();
    case Task::rebuild: return after_rebuild();
    case Task::repair: task_ = Task::resume; return;
    case Task::resume: return after_resume();
    case Task::save: return after_save();
    default: REGROUP_CHECK(false);
  }
}

void MemberMachine::caught_up(bool needs_repair) {
  REGROUP_CHECK(task_ == Task::catch_up);
  if (!call_end_) return interrupt();
  lifecycle_ = Lifecycle::training;
  needs_repair ? interrupt() : advance();
}

void MemberMachine::cannot_start(std::string why) {
  REGROUP_CHECK(task_ == Task::load);
  end(Reason::state_lost, std::move(why));
  ending_.restart.emplace();
}

void MemberMachine::loaded(std::optional<Position> checkpoint) {
  REGROUP_CHECK(task_ == Task::load);
  // The checkpoint is from an earlier call. Going on would run that call's steps with this call's
  // body, and leave out what the program did in between. A new launch repeats both in the right
  // order.
  if (checkpoint && program_.step > 0 && *checkpoint < program_.opening()) {
    end(Reason::stopped, reload_.why +
                             ", and the program has left the call of run() in which the newest "
                             "checkpoint was taken");
    ending_.restart.emplace();
    return;
  }
  if (checkpoint) position_ = *checkpoint;
  opening_is_due_ = position_.opened;
  lifecycle_ = Lifecycle::training;
  roll_back_to_.reset();
  task_ = decision_ ? Task::resume : Task::publish;
}

void MemberMachine::enter_vote() {
  REGROUP_CHECK(task_ == Task::compute);
  transaction_.value().voted = true;
  task_ = Task::vote;
}

void MemberMachine::pass_vote(bool yields) {
  REGROUP_CHECK(task_ == Task::vote);
  yields_ = yields && transaction_.value().kind == Transaction::Kind::step;
  task_ = Task::update;
}

void MemberMachine::withdraw_vote() {
  REGROUP_CHECK(task_ == Task::vote);
  transaction_.value().voted = false;
  task_ = Task::compute;
}

void MemberMachine::interrupt() {
  REGROUP_CHECK(task_ != Task::update && task_ != Task::discard);
  decision_.reset();
  yields_ = false;
  task_ = Task::report;
  if (lifecycle_ == Lifecycle::stranded) {
    end(Reason::failed, "the ranks that are left do not fill the mesh");
  }
}

// Recovery.

void MemberMachine::start() { lifecycle_ = Lifecycle::loading; }

void MemberMachine::decide(Decision decision, MemberId self) {
  REGROUP_CHECK(task_ == Task::report);
  has_rank_ = decision.view.index_of(self).value() < decision.view.world();
  if (decision.undoes_opening && position_ == decision.position.opening()) undo_opening();
  follow_commit_rule(decision.position);
  decision_ = std::move(decision);
}

void MemberMachine::undo_opening() {
  REGROUP_CHECK(task_ == Task::report && position_.opened);
  position_ = position_.before_opening();
  transaction_.reset();
}

void MemberMachine::accept(const Offer& offer) {
  if (is_admitted()) {
    // If a peer has opened the next call, its state includes what the program wrote between the
    // calls. This member's state must include those writes too before any of it is compared, sent
    // or saved. Otherwise a peer has passed this member's vote, and the call goes on from there.
    REGROUP_CHECK(task_ == Task::report);
    must_leave_call_ = offer.position.opened;
    return follow_commit_rule(offer.position.before_opening());
  }
  position_ = offer.position;
  if (task_ != Task::none && call_end_) return advance();
  task_ = Task::none;
}

void MemberMachine::follow_commit_rule(Position agreed) {
  const Standing own = standing(report(0).progress, agreed);
  is_stale_ = own == Standing::stale;
  if (is_stale_) position_ = agreed;
  task_ = own == Standing::roll_forward ? Task::update : Task::discard;
}

/// Continues after the interrupted transaction, if there was one, has been applied or undone.
void MemberMachine::after_verdict() {
  if (must_leave_call_) return leave_call();
  const bool stops = is_alone_ || decision_.value().saves();
  task_ = stops ? Task::save : Task::rebuild;
}

void MemberMachine::after_rebuild() {
  const Decision& decision = decision_.value();
  opening_is_due_ = position_.opened;  // Some ranks may not have passed it, so all repeat it.
  if (decision.action == Decision::Action::close) {
    lifecycle_ = decision.stranded ? Lifecycle::stranded : Lifecycle::closed;
    task_ = Task::resume;
  } else if (decision.reload) {
    lifecycle_ = Lifecycle::loading;
    reload_ = *decision.reload;
    task_ = has_rank_ && !reload_.deferred ? Task::load : Task::resume;
  } else {
    if (!holds_state()) lifecycle_ = Lifecycle::training;
    task_ = Task::repair;
  }
}

void MemberMachine::after_resume() {
  const bool is_paused = std::exchange(decision_, std::nullopt).value().hold && !is_closed();
  if (!has_rank_) {
    lifecycle_ = Lifecycle::standby;
    roll_back_to_.reset();
  }
  if (!has_rank_ || is_paused) return interrupt();
  if (call_end_) return advance();
  task_ = Task::none;
}

// The emergency checkpoint.

/// Without a coordinator, each member saves what it has committed. If a member has voted, and finds
/// a peer's checkpoint from after that vote, the peer has passed the vote. The member then applies
/// its update and saves again.
void MemberMachine::lose_coordinator(bool can_save, std::string why) {
  REGROUP_CHECK(task_ == Task::report);
  if (!is_admitted()) return end(Reason::finished, "the coordinator is gone; this spare leaves");
  is_alone_ = true;
  end(Reason::stopped, std::move(why));
  if (can_save && holds_state() && !roll_back_to_) task_ = Task::save;
}

void MemberMachine::after_save() {
  if (!is_alone_)
    return end(Reason::stopped, "the coordinator was lost while the job was stopping");
  const bool may_follow = transaction_ && transaction_->voted && transaction_->target != position_;
  task_ = may_follow ? Task::watch : Task::end;
}

void MemberMachine::found_peer(std::optional<Position> saved) {
  REGROUP_CHECK(task_ == Task::watch);
  must_leave_call_ = saved && saved->opened;
  task_ = saved ? Task::update : Task::end;
}

void MemberMachine::end(Reason reason, std::string why) {
  ending_ = {reason, std::move(why)};
  task_ = Task::end;
}

}  // namespace regroup::protocol
