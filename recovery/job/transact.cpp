// Steps and sections: compute, vote, update, publish.

#include <algorithm>
#include <array>
#include <utility>

#include "recovery/job/job_impl.hpp"
#include "recovery/state/mirrors.hpp"

namespace regroup {
namespace {

using namespace protocol;
using Reason = Terminated::Reason;

/// Of M microbatches each of d ranks gets M / d, and the first M % d one more.
std::vector<MicrobatchId> share_of(MicrobatchId first, int microbatches, const Mesh& mesh,
                                   Rank rank) {
  const Range share = shard_range(microbatches, 1, mesh.dp(), mesh.coordinates(rank).dp);
  std::vector<MicrobatchId> ids;
  for (std::uint64_t i = share.begin; i < share.end; ++i) ids.push_back(first + i);
  if (mesh.shape().ep > 1) ids.resize((microbatches + mesh.dp() - 1) / mesh.dp(), no_microbatch);
  return ids;
}

/// What a rank says in a vote. All get the greatest value of each field.
struct Ballot {
  /// The greatest of a value and of its complement show whether all ranks gave the same.
  std::int32_t step;
  std::int32_t not_step;
  std::int32_t stage;
  std::int32_t not_stage;
  std::int32_t yields;
  std::int32_t rests;
  std::int32_t wants_comparison;
  std::int32_t has_changed_early;
  std::int32_t has_written_since_step;
  std::int32_t is_unsaved;
};

/// Returns what all ranks have said. Throws Terminated if they are not at the same position.
Ballot cast(const Group& ranks, Ballot ballot) {
  const std::int32_t own_step = ballot.step;
  ballot.not_step = ~ballot.step;
  ballot.not_stage = ~ballot.stage;
  ranks.all_reduce(Buffer(&ballot, sizeof ballot / sizeof own_step, DataType::int32),
                   ReduceOp::max);
  if (ballot.step == ~ballot.not_step && ballot.stage == ~ballot.not_stage) return ballot;
  throw Terminated(
      Reason::mismatch,
      fmt::format("at step {}, ranks disagree on what comes next: their calls of run() "
                  "and once() differ",
                  own_step));
}

}  // namespace

// 1. Compute.

void Job::Impl::compute(const Body& body) {
  latch_.check();
  const Kind kind = machine_.transaction().value().kind;
  const bool has_state = machine_.holds_state() && !retired();
  attempt_ = {.kind = kind, .has_state = has_state};
  current_step_ = step() + 1;
  if (kind == Kind::opening && has_state) check_adopted_writes();
  if (kind == Kind::closing && has_state) {
    // A rank with more steps to run is in a vote, and would never come to the checks below. This
    // ballot meets that one's, and is at a stage that no vote has.
    cast(vote_group_, {.step = static_cast<std::int32_t>(step()), .stage = -1});
    checker_.check_closing(step());
    save_at_closing();
  }
  if (kind == Kind::step) begin_step();
  if (kind == Kind::step || kind == Kind::section) run_body(body);
  if (machine_.task() == Task::compute) vote();
}

void Job::Impl::begin_step() {
  const std::int64_t consumed = counters_.consumed;
  const int microbatches = batching_.ramp ? batching_.ramp(consumed) : batching_.microbatches;
  require(microbatches >= 1 && microbatches <= batching_.microbatches,
          "the batch-size ramp gives {} microbatches, not 1 to {}", microbatches,
          batching_.microbatches);
  attempt_.step = {current_step_, microbatches, batching_.seed,
                   share_of(consumed, microbatches, mesh_, rank_), [this] { commit_in_body(); }};
  journal_.begin_step(current_step_);
  const auto share = static_cast<int>(std::ranges::count_if(
      attempt_.step.microbatches, [](MicrobatchId id) { return id != no_microbatch; }));
  timing_.emplace(step_timer_, StepTiming{generation_, current_step_, share});

  step_watch_.begin_step();
  compare_if_due();
}

/// It leaves the machine where the body's call of commit() has, if there was one.
void Job::Impl::run_body(const Body& body) {
  try {
    Step step(attempt_.step);
    release_custody();
    if (attempt_.kind == Kind::step) reach(Point::compute);
    body(step);
    take_custody();
  } catch (...) {
    take_custody();
    if (attempt_.step.committed) end_torn();
    if (!attempt_.commit_failure) throw;
  }
  if (!attempt_.commit_failure) return;

  // What the body has made of that exception does not count.
  try {
    std::rethrow_exception(attempt_.commit_failure);
  } catch (const StepAborted&) {
    const bool is_decided = machine_.task() != Task::compute;
    if (!is_decided) throw;
  }
}

// 2. Vote.

/// Step::commit(). A member that has voted may have to apply its update after all, and that is the
/// rest of the body. So it cannot unwind the body until the job has decided.
void Job::Impl::commit_in_body() {
  if (attempt_.commit_failure) std::rethrow_exception(attempt_.commit_failure);
  if (attempt_.step.committed) return;
  take_custody();
  try {
    try {
      vote();
    } catch (const StepAborted& aborted) {
      if (!machine_.is_in_doubt()) throw;
      interrupt(aborted);
      while (machine_.is_in_doubt()) attempt_task({});
      if (machine_.task() != Task::update) throw;
    }
    begin_update();
  } catch (...) {
    attempt_.commit_failure = std::current_exception();
    throw;
  }
  comm_.forbid(in_an_update);  // Until update() or end_torn().
}

void Job::Impl::vote() {
  const Position target = machine_.transaction().value().target;
  require(attempt_.kind != Kind::step || !retired(),
          "state or a publish hook was destroyed during step {}", target.step);
  if (timing_) timing_->end_phase();
  reach(Point::vote);
  drain_device();
  attempt_.has_state = attempt_.has_state && !retired();
  std::string changed;
  if (attempt_.has_state) {
    exchange_mirrors(table_, state_group_);
    raise_damage();
    if (attempt_.kind != Kind::opening) changed = table_.verify_in_place();
  }
  latch_.check();

  const Ballot own{.step = static_cast<std::int32_t>(target.step),
                   .stage = static_cast<std::int32_t>(target.stage()),
                   .yields = client_->yield_requested() || leaving(),
                   .rests = step_timer_.is_resting(),
                   .wants_comparison = checker_.wants_comparison(),
                   .has_changed_early = !changed.empty(),
                   .has_written_since_step = last_write_ > Position{target.step},
                   .is_unsaved = saved_step_ != target.step};
  machine_.enter_vote();
  const Ballot ballot = cast(vote_group_, own);
  if (ballot.has_changed_early != 0) refuse_or_repair(changed, target);
  step_timer_.time_next_step(ballot.rests == 0);
  attempt_.compare_next = ballot.wants_comparison != 0;
  attempt_.follows_writes = ballot.has_written_since_step != 0;
  attempt_.is_unsaved = ballot.is_unsaved != 0;
  // The rank that has written may be the one that dies.
  if (attempt_.follows_writes) last_write_ = std::max(last_write_, machine_.position());
  machine_.pass_vote(ballot.yields != 0);
  if (timing_) timing_->end_phase();
}

// 3. Update.

void Job::Impl::begin_update() {
  if (recovery_) table_.verify_in_place();  // The vote may have been a while ago.
  if (attempt_.kind == Kind::step) reach(Point::update);
  attempt_.step.committed = true;
  table_.begin_update();
  run_updates();
}

void Job::Impl::run_updates() {
  run_update([&] {
    // By index, as an update may add another.
    for (std::size_t& next = attempt_.next_update; next < attempt_.step.updates.size();) {
      std::exchange(attempt_.step.updates[next++], nullptr)();
    }
  });
}

void Job::Impl::update() {
  const bool is_step = attempt_.kind == Kind::step;
  if (attempt_.kind == Kind::opening) confirm_opening();
  if (attempt_.has_state) commit_mirrors(table_);
  if (is_step || attempt_.kind == Kind::section) {
    const std::optional<std::uint64_t> before = is_step ? std::nullopt : table_.digest();
    if (!attempt_.step.committed) begin_update();
    run_updates();
    run_update([&] {
      after_update.run();
      if (is_step) counters_ = {counters_.consumed + attempt_.step.global_microbatches};
      table_.end_update(is_step);
    });
    if (attempt_.has_state) extrapolate_mirrors(table_);
    if (!is_step) note_writes(before, machine_.transaction().value().target);
  }
  if (is_step) checker_.note_step(attempt_.compare_next);
  machine_.done();
  note_position();

  run_hooks("in a commit hook", [&] {
    const auto commits = std::exchange(attempt_.step.commits, {});
    for (const auto& committed : commits) committed();
  });
  journal_.commit_step();
  if (is_step) reach(Point::commit);
  if (timing_) timing_->end_phase();
}

/// The body has thrown after its commit point. The others have the step whole.
void Job::Impl::end_torn() {
  comm_.forbid(nullptr);
  const Terminated torn =
      tear(fmt::format("the program threw after the commit point of step {}: {}",
                       attempt_.step.number, describe_current_exception()));
  try {
    throw;
  } catch (const StepAborted&) {
    throw Terminated(torn);
  } catch (const Terminated&) {
    throw;
  } catch (...) {
    note_end(torn);
    throw;
  }
}

/// Returns whether the state is as it was at the last commit.
bool Job::Impl::undo_transaction() {
  journal_.discard_step();
  attempt_ = {};
  return table_.restore();
}

// 4. Publish.

/// After a step, an opening, or the job's first load.
void Job::Impl::after_commit() {
  const Attempt attempt = std::exchange(attempt_, {});
  if (attempt.kind == Kind::opening) {
    if (attempt.has_state && opening_needs_checkpoint(attempt)) save_checkpoint(view_);
    return machine_.done();
  }
  if (attempt.kind == Kind::step) {
    require(!retired(), "state or a publish hook was destroyed during step {}", step());
    refresh_mirrors(table_, state_group_);
  }
  step_watch_.end_step();
  if (machine_.yields()) {
    halt("the job regroups at a step boundary");
  } else {
    publish();
    if (timing_) timing_->end_phase();
    if (attempt.kind == Kind::step && checkpoint_is_due()) save_checkpoint(view_);
  }
  timing_.reset();
  machine_.done();
}

void Job::Impl::publish() {
  reach(Point::publish);
  raise_damage();  // What the update had to leave out comes from its twin first.
  table_.publish([&] {
    on_publish.run();
    drain_device();
  });
}

/// Waits until the device has done all that was asked of it, or a fault comes.
void Job::Impl::drain_device() {
  const Stopwatch::Pause pause(step_timer_.stopwatch().get());
  comm_.drain();
  table_.drain();
}

bool Job::Impl::checkpoint_is_due() const {
  const std::int64_t every = options_.checkpoint_every;
  return checkpointer_ && every > 0 && step() % every == 0;
}

/// A roll-back cannot return into an earlier call, so a run begins with a checkpoint of its own.
/// That at most doubles their number: a run that is shorter than the interval goes without.
bool Job::Impl::opening_needs_checkpoint(const Attempt& opening) const {
  const std::int64_t every = options_.checkpoint_every;
  return checkpointer_ && every > 0 && machine_.activity() == Activity::stepping &&
         last_step_ - step() >= every && (opening.follows_writes || opening.is_unsaved);
}

/// Any run may be the last, and the program may then overwrite its weights or drop them. Short runs
/// go without, and leave the last step to finish().
void Job::Impl::save_at_closing() {
  if (!checkpointer_ || step() == 0) return;
  const auto now = std::chrono::steady_clock::now();
  const bool is_recent = closing_saved_at_ && now < *closing_saved_at_ + std::chrono::minutes(1);
  std::int32_t is_wanted = saved_step_ != step() && !is_recent ? 1 : 0;
  state_group_.all_reduce({&is_wanted, 1}, ReduceOp::max);
  if (is_wanted == 0) return;
  closing_saved_at_ = now;
  save_checkpoint(view_);
}

void Job::Impl::save_checkpoint(const View& view) {
  checkpointer_.value().save(holder(view), machine_.position());
  saved_step_ = step();
}

}  // namespace regroup
