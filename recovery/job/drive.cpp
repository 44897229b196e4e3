// The program's calls, and the loop that carries out the tasks of the member's state machine.

#include <algorithm>
#include <array>
#include <utility>

#include "recovery/job/job_impl.hpp"
#include "src/base/log.hpp"

namespace regroup {
namespace {

/// As C++, CUDA, Python, NumPy and PyTorch put it.
bool tells_of_no_memory(std::string_view text) {
  return std::ranges::any_of(
      std::array{"bad_alloc", "out of memory", "MemoryError", "can't allocate memory"},
      [&](const char* words) { return text.find(words) != std::string_view::npos; });
}

}  // namespace

using Reason = Terminated::Reason;

void Job::Impl::run(std::int64_t last_step, const std::function<void(Step&)>& body) {
  const Custody custody = begin_call("run()");
  require(last_step >= 0 && body, "run() needs a body, and a last step of 0 or more");
  require(!retired(), "state or a publish hook has been destroyed, so the job's steps are over");
  seal();
  last_step_ = last_step;
  machine_.begin_run(last_step);
  drive(body);
}

bool Job::Impl::once(const std::function<void()>& body) {
  const Custody custody = begin_call("once()");
  require(body != nullptr, "once() needs a body");
  bool ran = false;
  machine_.begin_section();
  drive([&](Step& section) {
    reach(Point::section);
    body();
    section.on_commit([&] { ran = true; });
  });
  if (!ran) missed_start_up();
  return ran;
}

Recovery Job::Impl::recover(bool at_full_size) {
  const Custody custody = begin_call("recover()");
  require(latch_.tripped() || machine_.lifecycle() == Lifecycle::stranded,
          "there is no fault to recover from; abort() makes one");
  needs_full_size_ = at_full_size;
  machine_.begin_recovery(protocol::Activity::raw);
  drive({});
  needs_full_size_ = false;
  launcher_.update([&](WorkerStatus& news) { news.reached[2] = last_recovery_.generation; });
  return last_recovery_;
}

void Job::Impl::request_stop(std::string_view reason) {
  require(!reason.empty(), "a stop needs a reason");
  client_->send(protocol::StopRequest{std::string(reason.substr(0, max_reason_bytes))});
  abort(Cause::application, reason);
}

void Job::Impl::stop(std::string_view reason) {
  const Custody custody = begin_call("stop()");
  if (machine_.is_admitted()) {
    request_stop(reason);
    machine_.begin_stop();
    drive({});  // It returns only if the other ranks have finished.
  }
  end(Terminated(Reason::failed, std::string(reason)));
}

Job::Impl::Custody Job::Impl::begin_call(const char* name) {
  require(!busy_, "{} cannot be called from a step, a section or a hook", name);
  {
    const Custody custody(*this);
    if (latch_.ending()) end(*latch_.ending());
  }
  thrown_.reset();
  follow_exit();
  return Custody(*this);
}

void Job::Impl::drive(const Body& body) {
  const Busy busy(busy_);
  stack_dumper_.follow_this_thread();
  launcher_.update([](WorkerStatus& news) { news.is_in_call = true; });
  try {
    while (machine_.task() != Task::none) {
      attempt_task(body);
      if (hook_failure_ && !recovery_)
        std::rethrow_exception(std::exchange(hook_failure_, nullptr));
    }
  } catch (const Terminated& ending) {
    end(ending);
  } catch (...) {
    if (ending_) throw;
    abandon_call("it threw: " + describe_current_exception());
    throw;
  }
  launcher_.update([&](WorkerStatus& news) {
    news.is_in_call = false;
    news.reached = {machine_.program().step, machine_.program().section, news.reached[2]};
  });
}

void Job::Impl::abandon_call(const std::string& why) {
  thrown_ = why.substr(0, max_reason_bytes);
  abort(Cause::application, why);
  step_watch_.end_step();
  timing_.reset();
  recovery_.reset();
  // What the body has written early is lost. The next call would adopt it as good.
  if (machine_.transaction() && machine_.holds_state() && !retired()) is_intact();
  const bool is_undone = machine_.transaction() && undo_transaction();
  machine_.abandon_call();
  if (is_undone) run_restore_hooks();
}

void Job::Impl::attempt_task(const Body& body) {
  try {
    perform_task(body);
  } catch (const StepAborted& aborted) {
    interrupt(aborted);
  } catch (const device::Error& error) {
    act_on(error.finding());
    // Even a mild error may have cut a roll-forward short, which peers count on.
    if (recovery_ || machine_.task() == Task::update || machine_.task() == Task::adopt) {
      is_torn_ = true;
      throw Terminated(
          Reason::failed,
          fmt::format("the device has failed in a recovery or an update: {}", error.what()));
    }
    abort(Cause::device, error.what());
    timing_.reset();
    machine_.interrupt();
  } catch (const std::exception&) {
    if (!retries_for_memory()) throw;
  }
  note_position();
}

/// Unwinding has freed the attempt's memory, and a cache or a neighbour may have let go of more.
bool Job::Impl::retries_for_memory() {
  if (ending_ || machine_.task() != Task::compute || !options_.strategies.retry) return false;
  const std::string text = describe_current_exception();
  if (!tells_of_no_memory(text) || out_of_memory_at_ == machine_.position()) return false;
  out_of_memory_at_ = machine_.position();
  abort(Cause::application, "it threw, and tries once more: " + text);
  timing_.reset();
  machine_.interrupt();
  return true;
}

void Job::Impl::perform_task(const Body& body) {
  switch (machine_.task()) {
    // Between calls.
    case Task::catch_up: return catch_up();
    case Task::adopt: return adopt_writes();
    case Task::load: return load();

    // A transaction.
    case Task::compute: return compute(body);
    case Task::update: return update();
    case Task::publish: return after_commit();

    // A recovery: all report, follow the commit rule, move to the new view, fetch what they lack,
    // and go on. A new fault starts it again.
    case Task::report: return report();
    case Task::discard: return discard();
    case Task::rebuild: return rebuild();
    case Task::repair: return repair();
    case Task::resume: return resume();

    // The job cannot go on.
    case Task::save: return save_emergency_checkpoint();
    case Task::watch: return watch_for_peer();
    case Task::end: return give_up();

    case Task::vote:  // compute() goes through it.
    case Task::none: REGROUP_CHECK(false);
  }
}

void Job::Impl::interrupt(const StepAborted& aborted) {
  // If the program threw this itself, the latch is not tripped yet.
  abort(Cause::application, aborted.fault().evidence);
  timing_.reset();
  machine_.interrupt();
}

void Job::Impl::note_position() {
  const std::int64_t step = machine_.position().step;
  if (!machine_.is_admitted() || committed_step_ == step) return;
  // Neither coordinator nor launcher must take a job that has trained for one that has not.
  if (committed_step_.exchange(step) != 0) return;
  tell_launcher();
  client_->beat();
}

/// Ends the generation for this member alone, where the others need not be told.
void Job::Impl::halt(std::string why) {
  latch_.raise({Cause::membership, generation_, MemberId::none, -1, std::move(why)});
  at_boundary_ = true;
}

void Job::Impl::abort(Cause cause, std::string_view reason) {
  latch_.raise(
      {cause, generation_, member_, rank_, std::string(reason.substr(0, max_reason_bytes))});
}

void Job::Impl::roll_back(std::int64_t step, std::string_view reason) {
  require(machine_.task() == Task::compute && declaration_.complete,
          "roll_back() must be called from the body of a step, before its commit point");
  require(step >= 0 && step <= this->step(), "cannot roll back to step {} from step {}", step,
          this->step());
  require(checkpointer_.has_value(), "roll_back() needs a checkpoint folder");
  machine_.request_roll_back(step);
  abort(Cause::precision, reason);
  latch_.check();
  std::abort();  // A tripped latch throws.
}

/// Peers count on this member to finish an update. If it cannot, the member must go.
void Job::Impl::run_update(const std::function<void()>& work) {
  const NoOperations local(comm_, in_an_update);
  try {
    work();
  } catch (...) {
    throw tear(fmt::format("the program threw {}: {}", in_an_update, describe_current_exception()));
  }
}

/// Its copy is whole whatever these do, and peers may count on it. So their exception reaches the
/// program only once the recovery is over.
void Job::Impl::run_hooks(const char* where, const std::function<void()>& hooks) {
  const NoOperations local(comm_, where);
  try {
    hooks();
  } catch (...) {
    log::error("the program threw {}: {}", where, describe_current_exception());
    if (!hook_failure_) hook_failure_ = std::current_exception();
  }
}

/// Its copy may be torn between two steps, and must never be retried, donated or saved.
Terminated Job::Impl::tear(const std::string& why) {
  is_torn_ = true;
  client_->send(protocol::ProgramFailure{protocol::ProgramFailure::Site::update,
                                         why.substr(0, max_reason_bytes), step()});
  return {Reason::failed, why};
}

std::string Job::Impl::describe_current_exception() {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an unknown exception";
  }
}

}  // namespace regroup
