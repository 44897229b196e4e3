#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "src/collective/host/engine.hpp"
#include "src/collective/nccl/mismatch_checker.hpp"
#include "src/device/communicator.hpp"
#include "src/device/event.hpp"

namespace regroup::collective {

/// Names one of a member's communicators, and the stream that goes with it.
struct CommunicatorKey {
  static constexpr Rank everyone = -1;
  /// In place of a group's index, for a test of links. Such a communicator's errors are no fault.
  static constexpr int link_test = -1;

  int group = 0;
  Rank peer = everyone;  ///< For the messages between two ranks, the other one.

  auto operator<=>(const CommunicatorKey&) const = default;
};

/// A communicator that the program has used, as any member would name it. The last three fields are
/// only for that of a pair: the size of the group, and the two ranks.
struct CommunicatorUse {
  int group = 0;
  int size = 0;
  Rank low = 0;
  Rank high = 0;

  auto operator<=>(const CommunicatorUse&) const = default;
};

/// The device operations of one call or batch, from just before they are enqueued until they have
/// run. The thread that enqueues them fills it in; afterwards any thread may read it.
struct Launch {
  enum class State : std::uint8_t { launching, launched, finished };

  bool is_finished() const noexcept { return state == State::finished; }

  Generation generation = 0;  ///< The generation in which its DeviceGroup was built.
  std::string group;
  std::string_view operation;  ///< The name of the first operation.
  CudaStream stream;           ///< Where the operations end.
  /// The program's streams that may wait for it. Once it runs, the device engine's mutex guards
  /// them.
  std::vector<CudaStream> waiters;
  Clock::time_point began = Clock::now();
  Duration timeout{};
  std::optional<device::Event> event;  ///< Follows the operations. Set before `launched`.
  /// It runs on a stream of its own, and nothing has been told to wait for it yet.
  std::atomic<bool> is_detached = false;
  std::atomic<State> state = State::launching;
  std::shared_ptr<const Fault> fault;  ///< Set if it failed. The device engine's mutex guards it.
};

/// Owns a member's NCCL communicators and their streams, follows the launches on them, and aborts
/// them after a fault. Any thread.
///
/// The application may be blocked in CUDA, behind a kernel that waits for a dead peer, and so
/// cannot be relied on to notice a fault. Hence two threads start with the first device operation:
/// - The watcher ("regroup-device") polls the events, NCCL and the MismatchChecker, and trips the
///   fault latch on an error.
/// - The guard ("regroup-guard") enforces the deadlines. When the latch trips, it starts a third
///   thread ("regroup-abort") to abort all communicators, and gives that thread a time limit.
///
/// Any CUDA call can block behind one of the application's. So the guard makes none, and no thread
/// makes one while it holds the mutex.
class DeviceEngine : public std::enable_shared_from_this<DeviceEngine> {
 public:
  explicit DeviceEngine(std::shared_ptr<Engine> host) : host_(std::move(host)) {}

  const CommContext::Settings& settings() const noexcept { return settings_; }
  MismatchChecker& checker() noexcept { return checker_; }
  Generation generation() const noexcept { return generation_; }
  bool used() const noexcept { return used_; }
  bool hung() const noexcept { return phase_ == Phase::hung; }
  bool has_aborted() const noexcept { return phase_ != Phase::running; }
  /// When the abort that is under way will be given up. In the past if there is none.
  Clock::time_point abort_deadline() const noexcept { return abort_deadline_; }
  bool idle() const;

  // These implement the Backend functions of the same names; install() is its prepare_install().
  // The host engine must have been halted before quiesce() and close().
  void install(Generation generation);
  void quiesce();
  void close();
  void drain();
  void extend_deadlines(Clock::time_point until) noexcept { extended_deadline_ = until; }

  /// Lets the communicators outlive a fault of Cause::membership that comes next. Call it only
  /// after drain(). No launch uses them again unless take_kept() is called in a later generation.
  void keep();
  /// Ends a keep(). Returns whether there was one, and the communicators are still there.
  bool take_kept();

  /// Aborts the communicators that `selects` picks, though nothing has failed, and waits for that.
  /// Nothing may be under way on any communicator, and their other ranks must do the same.
  void discard(std::function<bool(CommunicatorKey)> selects);

  /// The communicators that the last few steps have used.
  void note_use(CommunicatorUse use);
  std::vector<CommunicatorUse> recent_uses() const;

  /// The stream of Regroup's own for operations on that communicator.
  CudaStream stream_for(CommunicatorKey key, bool has_high_priority = false);

  /// Calls `check`, which must send nothing, so that its UsageError costs no fault. Throws as an
  /// operation does.
  void prepare(const Launch& launch, const std::function<void()>& check);

  /// Calls `enqueue`, which puts operations on the CUDA stream of `launch`, and follows them until
  /// they have run. Throws as an operation does. Any error in `enqueue` is a fault.
  void run(const std::shared_ptr<Launch>& launch, const std::function<void()>& enqueue);

  /// For `enqueue`: makes a communicator that will be aborted together with all the others.
  std::shared_ptr<device::Communicator> make_communicator(CommunicatorKey key);
  /// Null if there is none. It may still be connecting.
  std::shared_ptr<device::Communicator> find(CommunicatorKey key) const;
  /// For `enqueue`: waits until `communicator` is ready. Even if this throws, the communicator puts
  /// nothing more on a CUDA stream afterwards, unless NCCL's abort has hung.
  void await(device::Communicator& communicator) const;
  /// For `enqueue`: only the second half of that promise, for a caller that is unwinding.
  void await_launch(const device::Communicator& communicator) const;
  /// For `enqueue`: waits until every communicator is ready.
  void await_all() const;
  /// For a loop in `enqueue`: throws once a fault has made it pointless.
  void check_running() const;
  /// For a handler in `enqueue`: makes its exception a fault now, and not only after unwinding.
  void latch_current_error();

  /// Makes later work on `stream` wait for `launch`, or for all launches. That holds after a
  /// fault too, because aborted kernels may still be writing the caller's buffers.
  void order(Launch& launch, CudaStream stream);
  void order_all(CudaStream stream);
  bool has_detached() const;

  /// Blocks until done(launch). Throws if its operations failed.
  void wait(Launch& launch);
  /// Calls order(), and throws if the operations are known to have failed.
  void wait(Launch& launch, CudaStream stream);
  bool done(Launch& launch);

 private:
  /// Unwinds `enqueue` once a fault has made it pointless. latch_errors() catches it.
  struct Halted : std::exception {};
  /// A fault moves running to stopping. The abort then ends in stopped, which install() turns back
  /// into running, or in hung, which is final.
  enum class Phase : std::uint8_t { running, stopping, stopped, hung };
  using Communicators = std::vector<std::shared_ptr<device::Communicator>>;
  using Selection = std::function<bool(CommunicatorKey)>;

  struct Kept {
    Generation generation = 0;
    Clock::time_point until;
  };

  void enter(const std::shared_ptr<Launch>& launch);
  void leave();
  bool halting() const noexcept { return phase_ != Phase::running || latch_.tripped(); }
  bool has_failed(const Launch& launch) const;
  bool is_keeping() const;
  Communicators select(const Selection& selects) const;
  void poll(Launch& launch);
  std::shared_ptr<Launch> oldest_unfinished();

  void latch_errors(const std::function<void()>& work, Generation generation);
  void raise(Cause cause, std::string evidence, Generation generation);
  void end(Terminated::Reason reason, const std::string& message);
  void end_on_device_loss(const device::Finding& finding);
  [[noreturn]] void throw_failure(std::string_view group, std::string_view operation);

  void run_watcher();
  void watch(const Communicators& communicators);
  void run_guard();
  void check_deadline();
  void stop(std::unique_lock<std::mutex>& lock);
  void abort_all(const Communicators& communicators);

  const std::shared_ptr<Engine> host_;
  /// A hung thread can outlive the latch. So background threads use it only under the mutex, and
  /// only while `closed_` is false.
  FaultLatch& latch_ = host_->latch();
  const CommContext::Settings& settings_ = host_->settings();
  MismatchChecker checker_;

  /// Guards the members below; the atomic ones may be read without it, and `extended_deadline_`
  /// written. `changed_` signals a change of phase, or the end of an activity that a stop awaits.
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<Phase> phase_ = Phase::running;
  std::atomic<bool> used_ = false;
  std::atomic<Generation> generation_ = 0;
  std::atomic<Clock::time_point> extended_deadline_{};
  std::atomic<Clock::time_point> abort_deadline_{};
  bool closed_ = false;
  bool aborting_ = false;  // The abort thread is running.
  bool watching_ = false;  // The watcher is polling, with the mutex released.
  int enqueuing_ = 0;      // How many threads are between enter() and leave().
  std::optional<Kept> kept_;
  Selection discarding_;  // Set while discard() waits for the guard.
  std::map<CommunicatorKey, std::shared_ptr<device::Communicator>> communicators_;
  std::map<CommunicatorKey, device::OwnStream> streams_;
  std::uint64_t drains_ = 0;
  std::map<CommunicatorUse, std::uint64_t> last_uses_;  // The value of `drains_` at each.
  std::deque<std::shared_ptr<Launch>> launches_;        // Oldest first.
  std::thread watcher_;
  std::thread guard_;
};

}  // namespace regroup::collective
