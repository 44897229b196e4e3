#include "src/collective/host/engine.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <system_error>

#include "src/base/check.hpp"
#include "src/base/posix.hpp"
#include "src/base/units.hpp"

namespace regroup::collective {
namespace {

using namespace std::chrono_literals;

/// A waiting thread counts its passes over the queues in which nothing moved. It spins for the
/// first `spins`, yields the processor until `passes`, and then sleeps.
struct SpinBudget {
  int spins;
  int passes;
};

// A pass over shared memory takes some tens of nanoseconds. A pass over the network is a system
// call, so a yield adds little to it, and saves much if the kernel has put the peer on the same
// core.
constexpr SpinBudget oversubscribed_budget{0, 50};
constexpr SpinBudget shared_memory_budget{2000, 2050};
constexpr SpinBudget network_budget{10, 210};

/// After this many spins, a thread looks whether it is keeping a peer off the processor. The kernel
/// often puts two members on one, when other programs are running.
constexpr int spins_before_look = 32;

constexpr unsigned passes_between_clock_reads = 4096;

/// A peer that has declared a group with other members may not know that it should ring this
/// member's doorbell. So a thread with unfinished tasks wakes at least this often, to look.
constexpr Duration longest_sleep = 1s;

/// How soon the background thread takes over the polling of the network after the last wait.
constexpr Duration background_delay = 5ms;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

std::string timeout_evidence(const TaskQueue& queue, const std::vector<int>& awaited,
                             Duration limit) {
  std::string text = fmt::format("{} on group {} was unfinished after its timeout of {}",
                                 to_string(queue.current()->operation.kind), queue.group(),
                                 format_duration(limit));
  constexpr std::size_t most_shown = 8;
  if (awaited.empty()) return text;
  const auto shown = std::span(awaited).first(std::min(awaited.size(), most_shown));
  text += shown.size() == 1 ? ", waiting for rank " : ", waiting for ranks ";
  text += fmt::format("{}", fmt::join(shown, ", "));
  if (awaited.size() > most_shown) text += fmt::format(" and {} more", awaited.size() - most_shown);
  return text;
}

}  // namespace

Engine::Engine(FaultLatch& latch, CommContext::Settings settings)
    : latch_(latch),
      settings_(std::move(settings)),
      fabric_(std::make_unique<transport::Fabric>(transport::Fabric::Settings{
          .job = settings_.job,
          .machine = settings_.machine.empty() ? machine_id() : settings_.machine,
          .share_memory = settings_.transport != Transport::ucx,
          .network = settings_.network})) {
  // A peer's connection is only set up once this member has polled the network, and that must
  // happen even while the application computes. Without a network, the thread starts on first need.
  if (fabric_->network() != nullptr) {
    background_ = start_thread("regroup-comm", [this] { run_in_background(); });
  }
  latch_.on_trip([control_block = &fabric_->control_block()] { control_block->ring(); });
}

void Engine::close() {
  std::unique_lock lock(lock_);
  latch_.on_trip(nullptr);
  closed_ = true;
  fail_tasks();
  background_needed_.notify_all();
  lock.unlock();
  if (background_.joinable()) background_.join();
  lock.lock();
  while (waiters_ != 0) {
    background_awaits_waiters_ = true;
    background_needed_.wait(lock);
  }
  queues_.clear();
  fabric_.reset();
}

void Engine::install(const Roster& roster) {
  require(!installed_ || roster.generation > fabric_->generation() ||
              (roster.generation == fabric_->generation() && (queues_.empty() || latch_.tripped())),
          "generation {} cannot follow generation {}", roster.generation, fabric_->generation());
  if (!active_.empty()) quiesce();
  queues_.clear();
  fabric_->install(roster.generation, roster.entries, roster.self);
  installed_ = true;
  world_ = roster.mesh.world();
  halted_.reset();
  stalls_.clear();
  failed_links_.clear();
  wake_sleeping_thread();
}

void Engine::quiesce() {
  halt({.cause = Cause::membership,
        .generation = fabric_->generation(),
        .evidence = "the group is being rebuilt"});
}

void Engine::warm_up(const std::vector<Roster::Entry>& peers) {
  for (const Roster::Entry& peer : peers) fabric_->warm_up(peer);
  wake_sleeping_thread();
}

void Engine::forbid(const char* reason) {
  const auto thread = std::this_thread::get_id();
  std::erase_if(forbidden_, [&](const auto& entry) { return entry.first == thread; });
  if (reason != nullptr) forbidden_.emplace_back(thread, reason);
}

std::vector<MemberId> Engine::awaited(Duration min_wait) const {
  const auto now = Clock::now();
  std::vector<MemberId> members;
  for (const TaskQueue* queue : active_) {
    if (now - queue->stalled_at().value_or(now) < min_wait) continue;
    for (const int entry : queue->awaited()) members.push_back(fabric_->member(entry));
  }
  std::sort(members.begin(), members.end());
  members.erase(std::unique(members.begin(), members.end()), members.end());
  return members;
}

void Engine::admit(std::string_view group, std::string_view operation) {
  // Writers hold the lock, so the count needs no atomic increment.
  admitted_.store(admitted_.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
  try {
    check(group, operation);
  } catch (const StepAborted&) {
    stalls_.record_refused_operation();
    throw;
  }
}

void Engine::check(std::string_view group, std::string_view operation) const {
  if (closed_) throw_failure(nullptr, group, operation);
  for (const auto& [thread, reason] : forbidden_) {
    require(thread != std::this_thread::get_id(), "{} is not allowed {}", operation, reason);
  }
  if (halted_) throw_failure(halted_.get(), group, operation);
  if (latch_.tripped()) latch_.check(group, operation);
  require(installed_, "{} on group {}: this member has no rank yet", operation, group);
}

TaskQueue* Engine::find(const transport::ChannelKey& key) {
  const auto found = queues_.find(key);
  return found == queues_.end() ? nullptr : &found->second;
}

TaskQueue& Engine::open(TaskQueue::Spec&& spec) {
  const transport::ChannelKey key = spec.key;
  const bool has_failpoint = settings_.failpoint != nullptr && (key.group & side_channel_bit) == 0;
  active_.reserve(std::bit_ceil(queues_.size() + 1));  // So that start() cannot fail half-way.
  return queues_.try_emplace(key, *fabric_, std::move(spec), has_failpoint).first->second;
}

bool Engine::has_used(int group) const {
  const auto first = queues_.lower_bound({.group = group});
  return first != queues_.end() && first->first.group == group;
}

void Engine::start(std::span<Task> tasks, Completion& completion) {
  for (Task& task : tasks) {
    task.completion = &completion;
    if (task.queue->current() == nullptr) active_.push_back(task.queue);
    task.queue->push(task);
    if (settings_.flight && (task.queue->key().group & side_channel_bit) == 0) {
      task.record = settings_.flight->begin(
          flight_call(task.operation, task.queue->group(), task.queue->pushed()));
    }
  }
  completion.unfinished = tasks.size();
  just_started_ = true;
}

void Engine::leave_running() {
  advance_all();  // Sends the first round now, without waiting for a thread to wake.
  wake_sleeping_thread();
  if (waiters_ == 0 && !active_.empty()) wake_background();
}

void Engine::wake_background() {
  background_needed_.notify_all();
  if (background_.joinable()) return;
  try {
    background_ = start_thread("regroup-comm", [this] { run_in_background(); });
  } catch (const std::system_error& error) {
    end(Terminated::Reason::failed, fmt::format("cannot start a thread: {}", error.what()));
  }
}

void Engine::wait(const Completion& completion, std::string_view group) {
  if (completion.unfinished != 0) {
    const Stopwatch::Pause pause(settings_.stopwatch.get());
    completion.waiter = std::this_thread::get_id();
    ++waiters_;
    ++waits_;
    const auto [spins, passes] = fabric_->oversubscribed()       ? oversubscribed_budget
                                 : fabric_->network() != nullptr ? network_budget
                                                                 : shared_memory_budget;
    for (int idle_passes = 0; completion.unfinished != 0;) {
      if (progress()) {
        idle_passes = 0;
      } else if (++idle_passes <= spins) {
        relax();
        if (idle_passes == spins_before_look && fabric_->shares_processor()) idle_passes = spins;
      } else if (idle_passes <= passes) {
        const Unlocked unlocked(lock_);
        std::this_thread::yield();
      } else {
        idle_passes = passes;
        sleep();
      }
      if (completion.unfinished != 0) lock_.yield();
    }
    if (--waiters_ == 0 && (std::exchange(background_awaits_waiters_, false) || !idle())) {
      closed_ ? background_needed_.notify_all() : wake_background();
    }
  }
  if (completion.failed) throw_failure(completion.fault.get(), group, completion.operation);
}

bool Engine::done(const Completion& completion) {
  if (completion.unfinished != 0 && latch_.tripped()) quiesce();
  return completion.unfinished == 0;
}

void Engine::cancel(const Completion& completion, std::string_view group) {
  if (done(completion)) return;
  raise(Cause::application, fabric_->self(),
        fmt::format("unfinished work on group {} was dropped", group));
}

/// One iteration of a waiting loop. Returns whether anything moved.
bool Engine::progress() {
  const bool moved = advance_all();
  if (moved) wake_sleeping_thread();
  if (++passes_ % passes_between_clock_reads == 0) check_deadlines();
  if (paused_.empty()) return moved;
  run_failpoint();
  return true;
}

/// Advances every active queue, or fails them after a fault. Returns whether anything moved.
///
/// After a death the queues get one last pass, as they would if the news had come a moment later. A
/// member that has slept through a complete vote then still passes it, and does not redo a step
/// whose effects the dead rank has had.
bool Engine::advance_all() {
  if (active_.empty() || !latch_.tripped()) return advance_queues();
  const std::optional<Fault> fault = latch_.fault();
  if (fault && fault->cause == Cause::died && !latch_.ending()) advance_queues();
  quiesce();
  return true;
}

/// Advances every active queue once, and turns any error into a fault or an end on the latch.
bool Engine::advance_queues() {
  const TaskQueue* advancing = nullptr;
  try {
    bool moved = fabric_->network() != nullptr && poll_network();
    for (std::size_t i = 0; i < active_.size();) {
      advancing = active_[i];
      moved = advance(*active_[i]) || moved;
      if (advancing->current() != nullptr) {
        ++i;
      } else {
        active_[i] = active_.back();
        active_.pop_back();
      }
    }
    return moved;
  } catch (const transport::PeerError& error) {
    if (error.kind() == transport::PeerError::Kind::unreachable) {
      raise(Cause::link, error.entry(), error.what());
    } else {
      end(Terminated::Reason::mismatch,
          fmt::format(
              "world ranks {} and {} disagree on the members of group {}, which is {} here; "
              "all must declare the same mesh, and the same lists in the same order",
              fabric_->self(), error.entry(), advancing->key().group, advancing->group()));
    }
  } catch (const MismatchError& error) {
    end(Terminated::Reason::mismatch,
        fmt::format("ranks disagree on operation {} of group {}: {}", advancing->sequence(),
                    advancing->group(), error.what()));
  } catch (const std::exception& error) {
    end(Terminated::Reason::failed,
        fmt::format("cannot communicate{}: {}", advancing ? " on group " + advancing->group() : "",
                    error.what()));
  }
  return true;
}

/// Skips the poll right after start(), so that the new task's first message leaves before that
/// system call. It never skips twice in a row, or a run of quick tasks would starve the network.
bool Engine::poll_network() {
  skipped_poll_ = std::exchange(just_started_, false) && !skipped_poll_;
  return skipped_poll_ || fabric_->network()->progress();
}

bool Engine::advance(TaskQueue& queue) {
  const TaskQueue::Status status = queue.advance();
  if (status == TaskQueue::Status::finished) {
    retire(queue.pop(), trace::FlightRecorder::Outcome::done);
    if (queue.timeout() > settings_.op_timeout) long_wait_deadline_ = Clock::time_point();
  } else if (status == TaskQueue::Status::at_failpoint) {
    paused_.push_back({&queue, queue.group(), to_string(queue.current()->operation.kind)});
  }
  return status != TaskQueue::Status::waiting;
}

Completion& Engine::retire(const Task& task, trace::FlightRecorder::Outcome outcome) const {
  if (settings_.flight) settings_.flight->end(task.record, outcome);
  --task.completion->unfinished;
  return *task.completion;
}

/// Calls the failpoint for one paused task. The lock is released meanwhile, so that a hook which
/// blocks, to simulate a hang, does not also block the recovery.
void Engine::run_failpoint() {
  const PausedTask paused = std::move(paused_.back());
  paused_.pop_back();
  const std::uint64_t halts = halts_;
  [&]() noexcept {
    const Unlocked unlocked(lock_);
    settings_.failpoint(paused.group, paused.operation);
  }();
  if (halts != halts_) return;  // The task has been failed, and its queue may be gone.
  paused.queue->resume();
  wake_sleeping_thread();
}

/// Blocks until a local peer, the network, the latch or a deadline may have made progress possible.
void Engine::sleep() {
  if (sleeping_) {
    sleep_ended_.wait(lock_);
    return;
  }
  transport::ControlBlock& control_block = fabric_->control_block();
  transport::Network* network = fabric_->network();
  const std::uint64_t halts = halts_;
  const std::optional<Duration> limit = check_deadlines();
  // Peers ring only once they see this announcement, so look for work once more after making it.
  control_block.announce_sleep();
  if (halts == halts_ && !advance_all() && (network == nullptr || network->arm())) {
    const int event_fd = network != nullptr ? network->event_fd() : -1;
    sleeping_ = true;
    {
      const Unlocked unlocked(lock_);
      control_block.sleep(event_fd, limit);
    }
    sleeping_ = doorbell_rung_ = false;
    sleep_ended_.notify_all();
  }
  control_block.announce_awake();
}

void Engine::wake_sleeping_thread() {
  if (sleeping_ && !std::exchange(doorbell_rung_, true)) fabric_->control_block().ring();
}

/// A connection reset can lose a message that was already sent, and perhaps only the sender sees
/// the reset. So a failed link is a fault even if no task here awaits that peer. But the peer may
/// just have finished, so the fault waits until an operation includes that peer, or has stalled.
/// Links to members without a rank are exempt, since a donor may exit once it has given its state.
void Engine::check_links(Clock::time_point now) {
  if (fabric_->network() == nullptr) return;
  for (auto& [member, failure] : fabric_->network()->check_links()) {
    for (Rank rank = 0; rank < world_; ++rank) {
      if (fabric_->member(rank) == member) failed_links_.try_emplace(rank, failure);
    }
  }
  for (const auto& [rank, failure] : failed_links_) {
    for (const TaskQueue* queue : active_) {
      if (queue->includes(rank) || now - queue->stalled_at().value_or(now) > 5s) {
        return raise(Cause::link, rank, failure);
      }
    }
  }
}

/// Raises a timeout if a task is overdue. Returns how long the caller may sleep: nothing for no
/// limit.
std::optional<Duration> Engine::check_deadlines() {
  if (active_.empty()) return std::nullopt;
  const auto now = Clock::now();
  check_links(now);
  if (active_.empty()) return std::nullopt;
  Duration limit = longest_sleep;
  for (TaskQueue* queue : active_) {
    queue->note_time(now);
    const auto began = queue->started_at().value_or(now);
    const auto deadline = std::max(began + queue->timeout(), extended_deadline());
    if (queue->timeout() > settings_.op_timeout) {
      long_wait_deadline_ = std::max(long_wait_deadline(), began + queue->timeout());
    }
    limit = std::min(limit, deadline - now);
    if (limit > 0s) continue;
    const std::vector<int> awaited = queue->awaited();
    raise(Cause::timeout, awaited.empty() ? fabric_->self() : awaited.front(),
          timeout_evidence(*queue, awaited, deadline - began));
    break;
  }
  return limit;
}

void Engine::run_in_background() {
  auto guard = lock();
  const bool has_network = fabric_->network() != nullptr;
  for (std::uint64_t waits = 0; !closed_;) {
    const bool recently_waited = std::exchange(waits, waits_) != waits_;
    if (has_network && recently_waited && (waiters_ != 0 || idle())) {
      // The application is likely to wait again soon, and will then poll the network itself. If
      // this thread slept on the network, each of those messages would cost a needless wake-up.
      background_needed_.wait_for(guard, background_delay);
    } else if (waiters_ != 0 || (idle() && !has_network)) {
      background_awaits_waiters_ = has_network;
      background_needed_.wait(guard);
    } else {
      // This thread never spins, because the application is computing, perhaps on this core.
      if (!progress()) sleep();
      lock_.yield();
    }
  }
}

/// Trips the latch with a fault that blames roster entry `entry`, and fails every task.
void Engine::raise(Cause cause, int entry, std::string evidence) {
  const Fault fault{.cause = cause,
                    .generation = fabric_->generation(),
                    .member = fabric_->member(entry),
                    .rank = entry,
                    .evidence = std::move(evidence)};
  latch_.raise(fault);
  halt(fault);
}

void Engine::end(Terminated::Reason reason, const std::string& message) {
  latch_.end(Terminated(reason, message));
  quiesce();
}

/// Fails every task, and refuses new ones until install(). They throw the latch's fault, or
/// `fallback` if the latch holds none, as when it has already been opened for a later generation.
void Engine::halt(const Fault& fallback) {
  if (!halted_) {
    halted_ = std::make_shared<const Fault>(latch_.fault().value_or(fallback));
    if (halted_->cause == Cause::timeout) stalls_.record_timeout();
  }
  fail_tasks();
}

void Engine::fail_tasks() {
  for (TaskQueue* queue : active_) {
    while (queue->current() != nullptr) {
      const Task& task = queue->pop();
      Completion& completion = retire(task, trace::FlightRecorder::Outcome::failed);
      if (std::exchange(completion.failed, true)) continue;
      completion.fault = halted_;
      completion.operation = to_string(task.operation.kind);
    }
  }
  long_wait_deadline_ = Clock::time_point();
  active_.clear();
  paused_.clear();
  ++halts_;
  wake_sleeping_thread();
}

/// Throws Terminated if the member has ended, otherwise StepAborted with `fault`. A null `fault`
/// means that the engine has closed, which is a UsageError.
void Engine::throw_failure(const Fault* fault, std::string_view group,
                           std::string_view operation) const {
  if (!closed_) {
    if (auto ending = latch_.ending()) throw Terminated(*ending);
  }
  require(fault != nullptr, "{} on group {}: its job no longer exists", operation, group);
  Fault seen = *fault;
  seen.group = group;
  seen.operation = operation;
  throw StepAborted(std::move(seen));
}

}  // namespace regroup::collective
