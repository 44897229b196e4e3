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
#include "src/collective/host/fair_mutex.hpp"
#include "src/collective/host/stall_tracker.hpp"
#include "src/transport/fabric.hpp"

namespace regroup::collective {

/// Marks the index of a group's shadow, which carries the host's part of its device operations.
inline constexpr int side_channel_bit = 1 << 30;

/// Drives a member's tasks. Any thread that waits for one advances them all; while none waits, a
/// background thread does. Buffers are touched only under the lock, so a task that has been failed
/// under it is at rest.
///
/// Every function but lock() needs the lock, and those that block let go of it meanwhile.
class Engine {
 public:
  /// Throws std::runtime_error if a transport cannot start.
  Engine(FaultLatch& latch, CommContext::Settings settings);

  [[nodiscard]] std::unique_lock<FairMutex> lock() { return std::unique_lock(lock_); }

  /// The result may not own the lock.
  [[nodiscard]] std::unique_lock<FairMutex> try_lock(Duration timeout) { return {lock_, timeout}; }

  /// Fails what is under way, and lets go of the latch and the transports. Of the functions below,
  /// only those that take an Completion, check() and admit() may then be called.
  void close();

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
  const CommContext::Settings& settings() const noexcept { return settings_; }
  void extend_deadlines(Clock::time_point until) noexcept { extended_deadline_ = until; }
  Clock::time_point extended_deadline() const noexcept { return extended_deadline_; }

  /// Throws unless the calling thread may start an operation now.
  void check(std::string_view group, std::string_view operation) const;
  /// The same, when it is about to.
  void admit(std::string_view group, std::string_view operation);

  /// Valid until install(). Null if there is none yet.
  TaskQueue* find(const transport::ChannelKey& key);
  TaskQueue& open(TaskQueue::Spec&& spec);
  bool has_used(int group) const;

  /// Queues tasks that know their stream. Follow with wait() or leave_running(), under one lock.
  void start(std::span<Task> tasks, Completion& completion);
  void leave_running();

  /// Throws if the tasks failed.
  void wait(const Completion& completion, std::string_view group);
  bool done(const Completion& completion);

  /// Tasks cannot stop alone, since peers may have seen half of them: this ends the generation.
  void cancel(const Completion& completion, std::string_view group);

  /// How many operations have been called. It needs no lock.
  std::uint64_t admitted() const noexcept { return admitted_; }

 private:
  struct PausedTask {
    TaskQueue* queue;
    std::string group;
    std::string_view operation;
  };

  bool progress();
  bool advance_all();
  bool poll_network();
  bool advance(TaskQueue& queue);
  Completion& retire(const Task& task, trace::FlightRecorder::Outcome outcome) const;
  void run_failpoint();
  void sleep();
  void check_links();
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

  FairMutex lock_;
  FaultLatch& latch_;
  const CommContext::Settings settings_;
  std::unique_ptr<transport::Fabric> fabric_;
  int world_ = 0;
  bool installed_ = false;
  bool closed_ = false;
  std::shared_ptr<const Fault> halted_;  // Outlasts the latch's fault, until install().
  std::vector<std::pair<std::thread::id, const char*>> forbidden_;
  std::atomic<Clock::time_point> extended_deadline_{};
  std::atomic<std::uint64_t> admitted_ = 0;

  std::map<transport::ChannelKey, TaskQueue> queues_;
  std::vector<TaskQueue*> active_;  // Those with tasks.
  std::vector<PausedTask> paused_;  // Those that have paused for the hook.
  StallTracker stalls_{queues_, active_};
  std::uint64_t halts_ = 0;
  unsigned passes_ = 0;
  bool just_started_ = false;
  bool skipped_poll_ = false;

  // One thread sleeps on the doorbell, and the others until it wakes.
  bool sleeping_ = false;
  bool doorbell_rung_ = false;
  std::condition_variable_any sleep_ended_;

  int waiters_ = 0;
  std::uint64_t waits_ = 0;
  bool background_awaits_waiters_ = false;
  std::condition_variable_any background_needed_;
  std::thread background_;
};

}  // namespace regroup::collective
