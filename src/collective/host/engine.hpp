#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "src/base/fault_latch.hpp"
#include "src/collective/comm_context.hpp"
#include "src/collective/exchange_log.hpp"
#include "src/collective/host/fair_mutex.hpp"
#include "src/collective/host/stall_tracker.hpp"
#include "src/transport/fabric.hpp"

namespace regroup::collective {

/// Set in the group index of a side channel: a host group that has the ranks of a group on the
/// device, and carries NCCL's ids and the MismatchChecker's signatures for it. Operations of a side
/// channel have no failpoint, and are not put in the flight ring.
inline constexpr int side_channel_bit = 1 << 30;
/// Also set in the index of a group's second side channel, which serves its pairs of ranks.
inline constexpr int pair_channel_bit = 1 << 27;

/// The progress engine of a member's host operations. It owns the transports and the task queues,
/// enforces the deadlines, and decides whether an operation of either back end may start.
///
/// Any thread that waits for a task advances all tasks. While no thread waits, the background
/// thread "regroup-comm" does. Callers' buffers are touched only under the lock, so once a task has
/// been failed under the lock, its buffers are free.
///
/// Every function needs the lock unless it says otherwise. Those that block release it meanwhile.
class Engine {
 public:
  /// Throws std::runtime_error if a transport cannot start.
  Engine(FaultLatch& latch, CommContext::Settings settings);

  [[nodiscard]] std::unique_lock<FairMutex> lock() { return std::unique_lock(lock_); }

  /// Gives up after `timeout`, so the result may not own the lock.
  [[nodiscard]] std::unique_lock<FairMutex> try_lock(Duration timeout) { return {lock_, timeout}; }

  /// Fails the tasks under way, stops the background thread, and releases the latch and the
  /// transports. It takes the lock itself. Afterwards, only wait(), done(), cancel(), check() and
  /// admit() may be called.
  void close();

  // CommContext documents the functions of the same names.
  void install(const Roster& roster);
  void quiesce();
  void warm_up(const std::vector<Roster::Entry>& peers);
  void forbid(const char* reason);
  bool idle() const noexcept { return active_.empty(); }
  std::vector<MemberId> awaited(Duration min_wait) const;
  const StallTracker& stalls() const noexcept { return stalls_; }
  const transport::Fabric& fabric() const noexcept { return *fabric_; }

  // These need no lock.
  FaultLatch& latch() const noexcept { return latch_; }
  ExchangeLog& exchanges() noexcept { return exchanges_; }
  const CommContext::Settings& settings() const noexcept { return settings_; }
  void extend_deadlines(Clock::time_point until) noexcept { extended_deadline_ = until; }
  Clock::time_point extended_deadline() const noexcept { return extended_deadline_; }
  Clock::time_point long_wait_deadline() const noexcept { return long_wait_deadline_; }

  /// Throws unless the calling thread may start an operation now.
  void check(std::string_view group, std::string_view operation) const;
  /// check() for an operation that is about to start, which is also counted in admitted().
  void admit(std::string_view group, std::string_view operation);

  /// The queue of a channel, or null until open() has made it. Queues are valid until install().
  TaskQueue* find(const transport::ChannelKey& key);
  TaskQueue& open(TaskQueue::Spec&& spec);
  bool has_used(int group) const;

  /// Queues `tasks`, whose `queue` must be set. Follow it with wait() or leave_running(), without
  /// releasing the lock in between.
  void start(std::span<Task> tasks, Completion& completion);
  /// Advances the tasks once, and leaves the rest to the waiting threads or the background thread.
  void leave_running();

  /// Advances all tasks until those of `completion` have ended. Throws if they failed.
  void wait(const Completion& completion, std::string_view group);
  bool done(const Completion& completion);

  /// If the tasks of `completion` are unfinished, raises a fault, which ends the generation. They
  /// cannot be stopped by themselves, because peers may have received half of their messages.
  void cancel(const Completion& completion, std::string_view group);

  /// How many operations have been called. It needs no lock.
  std::uint64_t admitted() const noexcept { return admitted_; }

 private:
  /// A task that has reached the failpoint, and waits for run_failpoint() to call the hook.
  struct PausedTask {
    TaskQueue* queue;
    std::string group;
    std::string_view operation;
  };

  bool progress();
  bool advance_all();
  bool advance_queues();
  bool poll_network();
  bool advance(TaskQueue& queue);
  Completion& retire(const Task& task, trace::FlightRecorder::Outcome outcome) const;
  void run_failpoint();
  void sleep();
  void check_links(Clock::time_point now);
  std::optional<Duration> check_deadlines();
  void wake_sleeping_thread();
  void run_in_background();
  void wake_background();

  void raise(Cause cause, int entry, std::string evidence);
  void end(Terminated::Reason reason, const std::string& message);
  void halt(const Fault& fallback);
  void fail_tasks();
  [[noreturn]] void throw_failure(const Fault* fault, std::string_view group,
                                  std::string_view operation) const;

  /// Guards every member that is neither const nor atomic, and also the queues, the transports and
  /// the ranks of every group.
  FairMutex lock_;
  FaultLatch& latch_;
  const CommContext::Settings settings_;
  std::unique_ptr<transport::Fabric> fabric_;
  int world_ = 0;
  bool installed_ = false;
  bool closed_ = false;
  /// The fault that has stopped this generation. It stays until install(), although the recovery
  /// opens the latch before that, so that no operation starts on the old channels in between.
  std::shared_ptr<const Fault> halted_;
  /// The threads that may not start operations, each with the reason that it gave to forbid().
  std::vector<std::pair<std::thread::id, const char*>> forbidden_;
  std::atomic<Clock::time_point> extended_deadline_{};
  std::atomic<Clock::time_point> long_wait_deadline_{};
  std::atomic<std::uint64_t> admitted_ = 0;
  ExchangeLog exchanges_;

  std::map<transport::ChannelKey, TaskQueue> queues_;
  std::vector<TaskQueue*> active_;  // The queues that have tasks.
  std::vector<PausedTask> paused_;  // Tasks at the failpoint.
  StallTracker stalls_{queues_, active_};
  std::map<Rank, std::string> failed_links_;  // In this generation, each with its error.
  std::uint64_t halts_ = 0;  // Counts fail_tasks(), to detect a halt across an unlock.
  unsigned passes_ = 0;
  bool just_started_ = false;  // These two are for poll_network().
  bool skipped_poll_ = false;

  // Only one thread at a time sleeps on the doorbell. Other idle threads wait for `sleep_ended_`.
  bool sleeping_ = false;
  bool doorbell_rung_ = false;
  std::condition_variable_any sleep_ended_;

  int waiters_ = 0;                         // Threads that are inside wait().
  std::uint64_t waits_ = 0;                 // Counts the calls of wait() that had to wait.
  bool background_awaits_waiters_ = false;  // The last waiter to leave must notify.
  std::condition_variable_any background_needed_;
  std::thread background_;
};

}  // namespace regroup::collective
