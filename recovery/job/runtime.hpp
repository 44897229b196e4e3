#pragma once

#include "recovery/control/launcher_ipc.hpp"
#include "recovery/control/service.hpp"
#include "recovery/job/failpoints.hpp"
#include "recovery/job/leave_signals.hpp"
#include "recovery/job/long_phases.hpp"
#include "recovery/job/stack_dumper.hpp"
#include "recovery/job/state_lock.hpp"
#include "recovery/job/step_timer.hpp"
#include "recovery/job/step_watch.hpp"
#include "recovery/protocol/member/member.hpp"
#include "src/collective/comm_context.hpp"

namespace regroup {

/// The services that all of Job::Impl's collaborators share. It only constructs them, and decides
/// nothing. Each service has a contract of its own, which says what threads may use it.
struct MemberRuntime {
  /// Starts a coordinator if this process must host the job's. The caller is the training thread.
  MemberRuntime(Options given, Failpoints& points);

  /// The number of committed steps.
  std::int64_t step() const noexcept { return machine.position().step; }
  /// How long a member that is ending waits for something that makes no progress. The launcher
  /// kills it after the grace period, and it must have reported its outcome by then.
  Duration orderly_wait() const noexcept { return options.grace_period * 3 / 4; }
  Group group(std::string_view name) { return comm.group(GroupRule::parse(name)); }
  void record_phase(trace::Phase phase) { journal.record(trace::Entered{phase}); }
  /// Implements Job::long_phase(). Any thread.
  Registration long_phase(std::string name, Duration limit) {
    return long_phases.begin(std::move(name), limit, stack_dumper.follows_this_thread(),
                             committed_step);
  }

  const Options options;  ///< With defaults filled in, and absolute paths.
  Failpoints& failpoints;
  LeaveSignals signals;

  // Only MemberSession writes these four. Any thread may read them.
  std::atomic<MemberId> member = MemberId::none;
  std::atomic<Rank> rank = -1;
  std::atomic<Generation> generation = 0;
  std::atomic<std::int64_t> committed_step = 0;
  /// See Heartbeat::checkpoint_step. Any thread may read it.
  std::atomic<std::int64_t> checkpoint_step = -1;

  /// Whether the training thread is in Job::Impl's task loop, or in a body or hook that it runs.
  std::atomic<bool> is_in_call = false;
  StateLock state_lock;
  StepWatch step_watch{options.op_timeout + options.heartbeat_timeout};
  trace::Journal journal{options.run_dir, trace::Journal::Role::member};
  LongPhases long_phases{journal, options.op_timeout};
  StackDumper stack_dumper;
  StepTimer step_timer;
  LauncherIpc launcher{options};
  FaultLatch latch;
  std::unique_ptr<Service> hosted_coordinator;    ///< Only on rank 0, and if no launcher hosts one.
  const Address coordinator;                      ///< With etcd, the address of an etcd server.
  const std::optional<NetworkInterface> network;  ///< Empty if the job is on loopback.
  CommContext comm;
  const Group vote_group = comm.group(InternalGroup::vote);
  const Group state_group = comm.group(InternalGroup::state);
  const Group repair_group = comm.group(InternalGroup::repair);
  const Group memory_copies_group = comm.group(InternalGroup::memory_copies);
  const Group folder_copies_group = comm.group(InternalGroup::folder_copies);
  protocol::MemberMachine machine;  ///< Guarded by `state_lock`.
};

inline constexpr const char* in_an_update = "in an update";

/// While this object lives, the calling thread's operations throw a UsageError that says `where`.
class NoOperations {
 public:
  NoOperations(CommContext& comm, const char* where) noexcept : comm_(comm) { comm.forbid(where); }
  NoOperations(const NoOperations&) = delete;
  ~NoOperations() { comm_.forbid(nullptr); }

 private:
  CommContext& comm_;
};

/// Keeps a flag set while this object lives.
class ScopedFlag {
 public:
  explicit ScopedFlag(std::atomic<bool>& flag) noexcept : flag_(flag) { flag = true; }
  ScopedFlag(const ScopedFlag&) = delete;
  ~ScopedFlag() { flag_ = false; }

 private:
  std::atomic<bool>& flag_;
};

/// A collective. ReduceOp::max tells whether `flag` is set on any rank, and ReduceOp::min on all.
bool reduce_flag(const Group& group, bool flag, ReduceOp op);

/// Tests `condition` at each `interval` until it holds. Returns false if `timeout` passes first.
bool poll_until(Duration timeout, Duration interval, const std::function<bool()>& condition);

/// Cuts a text of the program's to the length that a fault or a control message may carry.
std::string truncate_reason(std::string_view reason);

/// Call it in an exception handler.
std::string describe_current_exception();

}  // namespace regroup
