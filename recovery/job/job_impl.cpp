#include "recovery/job/job_impl.hpp"

#include <algorithm>
#include <array>

#include "src/base/log.hpp"

namespace regroup {
namespace {

using namespace protocol;
using Reason = Terminated::Reason;

/// Recognises the messages of C++, CUDA, Python, NumPy and PyTorch.
bool is_out_of_memory(std::string_view text) {
  return std::ranges::any_of(
      std::array{"bad_alloc", "out of memory", "MemoryError", "can't allocate memory"},
      [&](const char* words) { return text.find(words) != std::string_view::npos; });
}

/// Recognises the Python exceptions that no value can cause.
bool is_request_to_exit(std::string_view text) {
  return text.starts_with("SystemExit") || text.starts_with("KeyboardInterrupt");
}

}  // namespace

Job::Impl::Impl(Options options)
    : failpoints(options.inject, runtime, session, declarations),
      runtime(std::move(options), failpoints),
      watchdog(runtime,
               [this](const Terminated& ending) {
                 return termination.settle(ending, ending.reason() == Reason::stopped);
               }),
      exits(runtime, session, declarations, saver, termination,
            {[this] { run_tasks(); }, std::bind_front(&Impl::abandon_call, this),
             [this] { return recovery.make_report(); }}),
      transactions(runtime, session, declarations, writes, saver, termination,
                   std::bind_front(&Impl::await_verdict, this)) {}

Job::Impl::~Impl() {
  exits.unregister();
  watchdog.stop();
  session.update_launcher();
  exits.before_destruction();
  // A checkpoint's writer may be waiting for a peer to take its copy.
  if (saver.may_wait_for_peers())
    runtime.latch.end({Reason::failed, "this member has left the job"});
}

// The program's calls.

void Job::Impl::join() {
  session.connect(saver.last_run());
  try {
    session.await_rank(saver.checkpointer());
  } catch (const Terminated& ending) {
    // A stop promises a checkpoint to resume from, and there may be none. Termination checks that.
    if (ending.reason() == Reason::stopped) termination.terminate(ending);
    if (const std::optional<End> end = session.client().end()) {
      runtime.launcher.update([&](WorkerStatus& status) { status.restart = end->restart; });
    }
    throw;
  }
  saver.note_joined();
  declarations.fix_initial_rank();
}

void Job::Impl::set_mesh(const MeshShape& shape) {
  // The job may have shrunk before it knew its mesh, to a size that the mesh does not fit. One more
  // recovery then finds a size that it does fit.
  const int world = session.mesh().world();
  const int full_world = runtime.options.world_size;
  const bool fitting = (runtime.generation == 0 && machine_.is_admitted()) ||
                       fits(Mesh(full_world, shape).shape(), world);
  const Mesh mesh(fitting ? world : full_world, shape);
  if (!declarations.is_new_shape(mesh.shape())) return;
  if (const auto why = session.check_offered_shape(mesh.shape())) {
    termination.terminate({Reason::refused, *why});
  }
  if (fitting) session.set_mesh(mesh);
  declarations.set_shape(mesh.shape());
  if (!fitting) {
    session.suspend("the ranks that are left do not fill the mesh", false);
    machine_.begin_recovery(Activity::section);
    run_tasks();
    if (!machine_.is_admitted()) {
      termination.terminate({Reason::finished, "the job has no rank for this member"});
    }
  }
  declarations.fix_model_coords();
}

void Job::Impl::run(std::int64_t last_step, const Body& body) {
  const auto lock = begin_call("run()");
  require(last_step >= 0 && body, "run() needs a body, and a last step of 0 or more");
  require(!declarations.is_retired(),
          "state or a publish hook has been destroyed, so the job's steps are over");
  declarations.freeze();
  saver.begin_run(last_step);
  machine_.begin_run(last_step);
  run_tasks(body);
}

void Job::Impl::run(const std::function<Next()>& plan, const Body& body) {
  require(plan && body && !runtime.is_in_call,
          "run() needs a plan and a body, and cannot be called from a step, a section or a hook");
  const auto forget = [](std::function<Next()>* kept) { *kept = nullptr; };
  const std::unique_ptr<std::function<Next()>, decltype(forget)> guard(&(plan_ = plan));
  run(MemberMachine::endless, body);
}

bool Job::Impl::once(const std::function<void()>& body) {
  const auto lock = begin_call("once()");
  require(body != nullptr, "once() needs a body");
  bool ran = false;
  machine_.begin_section();
  run_tasks([&](Step& section) {
    failpoints.hit(Point::section);
    body();
    section.on_commit([&] { ran = true; });
  });
  if (!ran) loader.note_missed_start_up();
  return ran;
}

Recovery Job::Impl::recover(bool at_full_size) {
  const auto lock = begin_call("recover()");
  require(runtime.latch.tripped() || machine_.lifecycle() == MemberMachine::Lifecycle::stranded,
          "there is no fault to recover from; abort() makes one");
  recovery.set_needs_full_size(at_full_size);
  machine_.begin_recovery(Activity::raw);
  run_tasks();
  recovery.set_needs_full_size(false);
  runtime.launcher.update(
      [&](WorkerStatus& status) { status.reached[2] = recovery.last().generation; });
  return recovery.last();
}

void Job::Impl::stop(std::string_view reason) {
  const auto lock = begin_call("stop()");
  if (machine_.is_admitted()) {
    session.request_stop(reason);
    machine_.begin_stop();
    run_tasks();  // This throws Terminated, unless the other ranks have already finished.
  }
  termination.terminate({Reason::failed, std::string(reason)});
}

void Job::Impl::roll_back(std::int64_t step, std::string_view reason) {
  require(machine_.task() == Task::compute && declarations.is_frozen(),
          "roll_back() must be called from the body of a step, before its commit point");
  require(step >= 0 && step <= runtime.step(), "cannot roll back to step {} from step {}", step,
          runtime.step());
  require(Policy::of(runtime.options).has_checkpoints(),
          "roll_back() needs a checkpoint folder, or checkpoints in memory");
  if (may_have_read_garbage()) runtime.latch.check();
  machine_.request_roll_back(step);
  session.abort(Cause::precision, reason);
  runtime.latch.check();
  std::abort();  // Not reached: a tripped latch throws.
}

/// Throws Terminated if the member has ended. Otherwise it returns with the StateLock held.
std::unique_lock<StateLock> Job::Impl::begin_call(const char* name) {
  require(!runtime.is_in_call, "{} cannot be called from a step, a section or a hook", name);
  std::unique_lock lock(runtime.state_lock);
  if (const auto ending = runtime.latch.ending()) termination.terminate(*ending);
  exits.begin_call();
  return lock;
}

// The task loop.

/// Carries out the machine's tasks until the program's call is over. `body` is that of the call's
/// steps or section.
void Job::Impl::run_tasks(const Body& body) {
  const ScopedFlag in_call(runtime.is_in_call);
  runtime.stack_dumper.follow_this_thread();
  runtime.launcher.update([](WorkerStatus& status) { status.is_in_call = true; });
  try {
    while (machine_.task() != Task::none) {
      attempt_task(body);
      if (!recovery.is_under_way()) declarations.rethrow_hook_failure();
    }
  } catch (const Terminated& ending) {
    termination.terminate(ending);
  } catch (...) {
    if (!termination.has_ended()) abandon_call("it threw: " + describe_current_exception());
    throw;
  }
  runtime.launcher.update([&](WorkerStatus& status) {
    status.is_in_call = false;
    status.reached = {machine_.program().step, machine_.program().section, status.reached[2]};
  });
}

/// Performs one task, and turns the failures that a recovery can deal with into an interrupt.
void Job::Impl::attempt_task(const Body& body) {
  try {
    perform_task(body);
  } catch (const StepAborted& aborted) {
    // If the fault latch has thrown this, the latch keeps the real cause, such as a peer's death.
    interrupt(Cause::application, aborted.fault().evidence);
  } catch (const device::Error& error) {
    session.act_on(error.finding());
    // Even a mild error may have cut an update or a repair short, and peers rely on both.
    const Task task = machine_.task();
    if (recovery.is_under_way() || task == Task::update || task == Task::adopt) {
      termination.mark_torn();
      throw Terminated(
          Reason::failed,
          fmt::format("the device has failed in a recovery or an update: {}", error.what()));
    }
    interrupt(Cause::device, error.what());
  } catch (const std::exception&) {
    if (!retry_after_out_of_memory() && !retry_after_garbage()) throw;
  }
  session.note_position();
}

void Job::Impl::perform_task(const Body& body) {
  switch (machine_.task()) {
    // At the start of a call.
    case Task::catch_up: return loader.catch_up();
    case Task::adopt: return writes.adopt();
    case Task::load: return loader.load();

    // A transaction.
    case Task::compute: return compute(body);
    case Task::update: return transactions.update(recovery.is_under_way());
    case Task::publish: return transactions.publish();

    // A recovery.
    case Task::report: return recovery.report();
    case Task::discard: return recovery.discard();
    case Task::rebuild: return recovery.rebuild();
    case Task::repair: return recovery.repair();
    case Task::resume: return recovery.resume();

    // The job cannot go on.
    case Task::save: return termination.save_emergency_checkpoint();
    case Task::watch: return termination.watch_for_peer();
    case Task::end: return termination.give_up();

    case Task::vote:  // TransactionRunner::compute() goes on through the vote.
    case Task::none: REGROUP_CHECK(false);
  }
}

void Job::Impl::compute(const Body& body) {
  if (!plan_) return transactions.compute(body);
  const Next next = plan_();
  const bool is_section = next.kind == Next::Kind::section;
  machine_.replan(is_section, next.kind == Next::Kind::end ? Position{next.step, next.sections}
                                                           : Position{MemberMachine::endless});
  if (machine_.task() != Task::compute) return;
  transactions.compute([&](Step& step) {
    if (is_section) failpoints.hit(Point::section);
    body(step);
  });
}

/// Sends the machine into a recovery. The latch keeps its first fault, so `cause` and `reason`
/// count only if it has not tripped yet, as when the program has thrown a StepAborted of its own.
void Job::Impl::interrupt(Cause cause, std::string_view reason) {
  session.abort(cause, reason);
  runtime.step_timer.end_attempt();
  machine_.interrupt();
}

/// See TransactionRunner::AwaitVerdict. This runs the task loop from inside the body of a step.
bool Job::Impl::await_verdict(const StepAborted& aborted) {
  interrupt(Cause::application, aborted.fault().evidence);
  while (machine_.is_in_doubt()) attempt_task({});
  return recovery.is_under_way();
}

/// An aborted NCCL kernel ends with garbage and no error, on the peers of the rank that aborted
/// too. The news of that abort comes later, so this waits for it.
bool Job::Impl::may_have_read_garbage() {
  if (!runtime.comm.uses_device() || session.mesh().world() == 1) return false;
  return poll_until(runtime.options.heartbeat_timeout, std::chrono::milliseconds(1),
                    [&] { return runtime.latch.tripped(); });
}

/// Garbage can make a body throw anything, on many ranks at once. If the exception is the program's
/// own, it comes again in the next attempt.
bool Job::Impl::retry_after_garbage() {
  if (machine_.task() != Task::compute || termination.has_ended()) return false;
  const std::string text = describe_current_exception();
  if (is_request_to_exit(text) || !may_have_read_garbage()) return false;
  log::warning("ignoring an exception, since a fault may have left garbage on the device: {}",
               log::printable(truncate_reason(text)));
  interrupt(Cause::application, text);
  return true;
}

/// A body that runs out of memory gets one more attempt at the same position. Unwinding has freed
/// the first attempt's memory, and a cache or another process may have freed more.
bool Job::Impl::retry_after_out_of_memory() {
  const bool may_retry = runtime.options.strategies.retry && !termination.has_ended();
  if (!may_retry || machine_.task() != Task::compute) return false;
  const std::string text = describe_current_exception();
  if (!is_out_of_memory(text) || out_of_memory_at_ == machine_.position()) return false;
  out_of_memory_at_ = machine_.position();
  interrupt(Cause::application, "it threw, and tries once more: " + text);
  return true;
}

/// The program leaves its call by an exception or by exit(). This aborts the transaction on every
/// rank and undoes it here, so that the program may call again, or leave with the last commit.
void Job::Impl::abandon_call(const std::string& why) {
  exits.note_call_failure(why);
  session.abort(Cause::application, why);
  runtime.step_watch.end_step();
  runtime.step_timer.end_attempt();
  recovery.abandon();
  // Whatever the body has written before its commit point must be marked as bad now. Otherwise the
  // next call would adopt it as a write between calls.
  if (machine_.transaction() && declarations.has_state()) termination.verify_intact();
  const bool is_undone = transactions.undo();
  machine_.abandon_call();
  if (is_undone) declarations.run_restore_hooks();
}

}  // namespace regroup
