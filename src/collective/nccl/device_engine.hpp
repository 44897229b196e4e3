#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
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

/// The operations of one call or batch, from before their launch until they have run.
struct Launch {
  enum class State : std::uint8_t { launching, launched, finished };

  bool is_finished() const noexcept { return state == State::finished; }

  Generation generation = 0;  ///< That its group was built in.
  std::string group;
  std::string_view operation;
  CudaStream stream;
  Clock::time_point began = Clock::now();
  std::optional<device::Event> event;  ///< Set before it is launched.
  std::atomic<State> state = State::launching;
  std::shared_ptr<const Fault> fault;  ///< Set if it failed. The device engine's mutex guards it.
};

/// Looks after a member's NCCL communicators and what runs on them. Any thread.
///
/// The application may be blocked in CUDA, behind a kernel that waits for a dead peer. So two
/// threads start with the first device operation. The watcher polls events, NCCL and the auditor,
/// and trips the latch. The guard sees the latch trip, and has everything aborted. It makes no CUDA
/// call, as one can block behind the application's; nor is any made under the mutex.
class DeviceEngine : public std::enable_shared_from_this<DeviceEngine> {
 public:
  explicit DeviceEngine(std::shared_ptr<Engine> host) : host_(std::move(host)) {}

  const CommContext::Settings& settings() const noexcept { return settings_; }
  MismatchChecker& checker() noexcept { return checker_; }
  Generation generation() const noexcept { return generation_; }
  bool used() const noexcept { return used_; }
  bool hung() const noexcept { return phase_ == Phase::hung; }
  bool idle() const;

  /// As CommContext's. The host engine must have been halted before quiesce() and
  /// close().
  void install(Generation generation);
  void quiesce();
  void close();
  void drain();
  void extend_deadlines(Clock::time_point until) noexcept { extended_deadline_ = until; }

  /// Calls `check`, which sends nothing. Throws as an operation does.
  void prepare(const Launch& launch, const std::function<void()>& check);

  /// Calls `launch`, which puts operations on the ticket's stream, and notes when they end. Throws
  /// as an operation does.
  void run(const std::shared_ptr<Launch>& launch, const std::function<void()>& enqueue);

  /// For `launch`: a communicator that is aborted with the others, and a wait until it is ready.
  /// Even if that throws, nothing more reaches a stream afterwards, unless the abort has hung.
  std::shared_ptr<device::Communicator> make_communicator();
  void await(device::Communicator& communicator) const;

  /// Throws if the operations failed.
  void wait(Launch& launch);
  bool done(Launch& launch);

 private:
  struct Halted : std::exception {};
  enum class Phase : std::uint8_t { running, stopping, stopped, hung };
  using Communicators = std::vector<std::shared_ptr<device::Communicator>>;

  void enter(const std::shared_ptr<Launch>& launch);
  void leave();
  bool halting() const noexcept { return phase_ != Phase::running || latch_.tripped(); }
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
  FaultLatch& latch_ = host_->latch();
  const CommContext::Settings& settings_ = host_->settings();
  MismatchChecker checker_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<Phase> phase_ = Phase::running;
  std::atomic<bool> used_ = false;
  std::atomic<Generation> generation_ = 0;
  std::atomic<Clock::time_point> extended_deadline_{};
  bool closed_ = false;
  bool aborting_ = false;
  bool watching_ = false;
  int enqueuing_ = 0;
  Communicators communicators_;
  std::deque<std::shared_ptr<Launch>> launches_;  // Oldest first.
  std::thread watcher_;
  std::thread guard_;
};

}  // namespace regroup::collective
