#include "src/collective/nccl/device_engine.hpp"

#include <algorithm>
#include <utility>

#include "src/base/check.hpp"
#include "src/base/log.hpp"
#include "src/base/posix.hpp"
#include "src/base/units.hpp"
#include "src/device/backoff.hpp"
#include "src/device/memory.hpp"

namespace regroup::collective {
namespace {

using namespace std::chrono_literals;
using Reason = Terminated::Reason;
using State = Launch::State;

constexpr Duration poll_interval = 5ms;

/// A communicator counts as recently used for this many drains, of which a step has one or two.
constexpr std::uint64_t recent_drains = 8;

bool is_any(CommunicatorKey /*key*/) { return true; }
bool is_no_test(CommunicatorKey key) { return key.group != CommunicatorKey::link_test; }

}  // namespace

bool DeviceEngine::idle() const {
  if (!checker_.idle()) return false;
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(launches_, &Launch::is_finished);
}

void DeviceEngine::install(Generation generation) {
  const std::lock_guard lock(mutex_);
  generation_ = generation;
  if (phase_ == Phase::stopped) phase_ = Phase::running;
}

void DeviceEngine::quiesce() {
  if (!used_) return;
  std::unique_lock lock(mutex_);
  if (phase_ == Phase::running && !is_keeping()) phase_ = Phase::stopping;
  changed_.notify_all();
  changed_.wait(lock, [&] { return phase_ != Phase::stopping; });
  lock.unlock();
  checker_.clear();
}

void DeviceEngine::keep() {
  const std::lock_guard lock(mutex_);
  // A peer that has met a fault aborts its communicators, which can hang until this member has
  // aborted too. That peer must not run out of time, so the keeping ends well before.
  kept_ = {generation_, Clock::now() + settings_.abort_timeout / 4};
}

bool DeviceEngine::take_kept() {
  const std::lock_guard lock(mutex_);
  return std::exchange(kept_, std::nullopt).has_value();
}

/// Needs the mutex.
bool DeviceEngine::is_keeping() const {
  if (!kept_ || Clock::now() > kept_->until || latch_.ending()) return false;
  const std::optional<Fault> fault = latch_.fault();
  return !fault || fault->cause == Cause::membership;
}

void DeviceEngine::discard(Selection selects) {
  std::unique_lock lock(mutex_);
  if (phase_ != Phase::running || select(selects).empty()) return;
  discarding_ = std::move(selects);
  phase_ = Phase::stopping;
  changed_.notify_all();
  changed_.wait(lock, [&] { return phase_ != Phase::stopping; });
  discarding_ = nullptr;
  if (phase_ == Phase::stopped) phase_ = Phase::running;
  if (phase_ != Phase::hung) return;
  // The recovery that follows lets this member hand its state over.
  latch_.raise({Cause::device, generation_, MemberId::none, -1, "NCCL's abort has hung"});
}

void DeviceEngine::note_use(CommunicatorUse use) {
  const std::lock_guard lock(mutex_);
  last_uses_[use] = drains_;
}

std::vector<CommunicatorUse> DeviceEngine::recent_uses() const {
  const std::lock_guard lock(mutex_);
  std::vector<CommunicatorUse> uses;
  for (const auto& [use, drains] : last_uses_) {
    if (drains_ - drains <= recent_drains) uses.push_back(use);
  }
  return uses;
}

CudaStream DeviceEngine::stream_for(CommunicatorKey key, bool has_high_priority) {
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = streams_.find(key); found != streams_.end()) return found->second.get();
  }
  device::OwnStream made(has_high_priority);
  const std::lock_guard lock(mutex_);
  return streams_.try_emplace(key, std::move(made)).first->second.get();
}

void DeviceEngine::close() {
  take_kept();
  quiesce();
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  changed_.notify_all();
  if (guard_.joinable()) guard_.join();
  if (watcher_.joinable()) hung() ? watcher_.detach() : watcher_.join();
}

void DeviceEngine::drain() {
  if (!used_) return;
  for (const device::Backoff backoff;; backoff.pause()) {
    std::shared_ptr<Launch> pending;
    bool agreed = false;
    latch_errors(
        [&] {
          agreed = checker_.advance();
          pending = oldest_unfinished();
        },
        generation_);
    if (halting())
      pending ? throw_failure(pending->group, pending->operation) : throw_failure({}, {});
    if (agreed && !pending) break;
  }
  const std::lock_guard lock(mutex_);
  ++drains_;
}

void DeviceEngine::prepare(const Launch& launch, const std::function<void()>& check) {
  latch_errors(check, generation_);
  if (latch_.tripped()) throw_failure(launch.group, launch.operation);
}

void DeviceEngine::run(const std::shared_ptr<Launch>& launch,
                       const std::function<void()>& enqueue) {
  enter(launch);
  try {
    latch_errors(
        [&] {
          enqueue();
          launch->event.emplace(launch->stream);
          launch->state = State::launched;
        },
        generation_);
  } catch (...) {
    // Peers may have received half of the launch, so this generation cannot go on.
    raise(Cause::device, fmt::format("{} could not be launched", launch->operation), generation_);
    leave();
    throw;
  }
  leave();
  if (launch->state == State::launching) throw_failure(launch->group, launch->operation);
}

/// Registers `launch`, or throws if its generation has been stopped. Starts the threads if needed.
void DeviceEngine::enter(const std::shared_ptr<Launch>& launch) {
  std::unique_lock lock(mutex_);
  if (kept_ && kept_->generation < launch->generation) {
    // The recovery has not asked the ranks whether all have kept theirs, so none may use them.
    kept_.reset();
    lock.unlock();
    discard(is_any);
    lock.lock();
  }
  if (phase_ != Phase::running || kept_ || launch->generation != generation_) {
    lock.unlock();
    if (phase_ == Phase::hung) end(Reason::failed, "NCCL's abort has hung, so the device is lost");
    throw_failure(launch->group, launch->operation);
  }
  if (!guard_.joinable()) guard_ = start_thread("regroup-guard", [this] { run_guard(); });
  used_ = true;
  if (!watcher_.joinable()) {
    watcher_ = start_thread("regroup-device", [self = shared_from_this()] { self->run_watcher(); });
  }
  launches_.push_back(launch);
  ++enqueuing_;
}

void DeviceEngine::leave() {
  const std::lock_guard lock(mutex_);
  if (--enqueuing_ == 0 && phase_ != Phase::running) changed_.notify_all();
}

std::shared_ptr<device::Communicator> DeviceEngine::make_communicator(CommunicatorKey key) {
  const std::lock_guard lock(mutex_);
  if (phase_ != Phase::running) throw Halted();
  REGROUP_CHECK(!communicators_.contains(key));
  return communicators_[key] = std::make_shared<device::Communicator>();
}

std::shared_ptr<device::Communicator> DeviceEngine::find(CommunicatorKey key) const {
  const std::lock_guard lock(mutex_);
  const auto found = communicators_.find(key);
  return found == communicators_.end() ? nullptr : found->second;
}

/// Needs the mutex.
DeviceEngine::Communicators DeviceEngine::select(const Selection& selects) const {
  Communicators selected;
  for (const auto& [key, communicator] : communicators_) {
    if (selects(key)) selected.push_back(communicator);
  }
  return selected;
}

void DeviceEngine::await(device::Communicator& communicator) const try {
  for (const device::Backoff backoff; !communicator.ready(); backoff.pause()) check_running();
} catch (...) {
  await_launch(communicator);
  throw;
}

/// Unwinding frees scratch buffers in stream order. That is only safe if NCCL's kernel is on the
/// stream before those frees, so this waits until NCCL has launched it or given it up.
void DeviceEngine::await_launch(const device::Communicator& communicator) const {
  for (const device::Backoff backoff; communicator.is_launching() && !hung();) backoff.pause();
}

void DeviceEngine::await_all() const {
  std::unique_lock lock(mutex_);
  const Communicators all = select(is_no_test);
  lock.unlock();
  for (const auto& communicator : all) await(*communicator);
}

void DeviceEngine::check_running() const {
  if (halting()) throw Halted();
}

void DeviceEngine::latch_current_error() {
  latch_errors([] { throw; }, generation_);
}

void DeviceEngine::order(Launch& launch, CudaStream stream) {
  launch.is_detached = false;
  if (launch.state != State::launched || stream == launch.stream) return;
  {
    const std::lock_guard lock(mutex_);
    if (closed_ || phase_ == Phase::hung) return;  // The event has happened, or never will.
    if (std::ranges::count(launch.waiters, stream) == 0) launch.waiters.push_back(stream);
  }
  latch_errors([&] { launch.event->precede(stream); }, generation_);
}

void DeviceEngine::order_all(CudaStream stream) {
  if (!used_) return;
  std::map<void*, std::shared_ptr<Launch>> last_by_stream;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& launch : launches_) {
      if (launch->state == State::launched) last_by_stream[launch->stream.handle] = launch;
    }
  }
  for (const auto& [handle, launch] : last_by_stream) order(*launch, stream);
}

bool DeviceEngine::has_detached() const {
  if (!used_) return false;
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(
      launches_, [](const auto& each) { return each->is_detached && !each->is_finished(); });
}

void DeviceEngine::wait(Launch& launch, CudaStream stream) {
  order(launch, stream);
  if (!launch.is_finished() && has_failed(launch)) wait(launch);
}

void DeviceEngine::wait(Launch& launch) {
  const Stopwatch::Pause pause(settings_.stopwatch.get());
  for (const device::Backoff backoff; !done(launch);) backoff.pause();
  if (launch.is_finished()) return;
  std::unique_lock lock(mutex_);
  if (closed_ || !launch.fault || latch_.ending()) {
    lock.unlock();
    throw_failure(launch.group, launch.operation);
  }
  Fault seen = *launch.fault;
  seen.group = launch.group;
  seen.operation = launch.operation;
  throw StepAborted(std::move(seen));
}

bool DeviceEngine::has_failed(const Launch& launch) const {
  const std::lock_guard lock(mutex_);
  return launch.fault != nullptr || halting();
}

bool DeviceEngine::done(Launch& launch) {
  if (launch.is_finished() || has_failed(launch)) return true;
  latch_errors([&] { poll(launch); }, generation_);
  return launch.is_finished();
}

/// Marks `launch` as finished if its event has happened. An aborted kernel ends as if it had
/// succeeded, so the event counts only if no abort has begun by the time that it is seen.
void DeviceEngine::poll(Launch& launch) {
  if (launch.state != State::launched || !launch.event->has_happened()) return;
  const std::lock_guard lock(mutex_);
  if (phase_ == Phase::running && !launch.fault) launch.state = State::finished;
}

/// Forgets the launches that have finished, and returns the oldest that has not, or null.
std::shared_ptr<Launch> DeviceEngine::oldest_unfinished() {
  for (std::shared_ptr<Launch> polled;;) {
    std::unique_lock lock(mutex_);
    while (!launches_.empty() && launches_.front()->is_finished()) launches_.pop_front();
    if (launches_.empty()) return nullptr;
    if (launches_.front() == polled) return polled;
    polled = launches_.front();
    lock.unlock();
    poll(*polled);
  }
}

/// Calls `work`, and turns an error of CUDA, NCCL or a side channel into a fault or an end on the
/// latch. Other exceptions, such as UsageError, pass through.
void DeviceEngine::latch_errors(const std::function<void()>& work, Generation generation) {
  using Failure = device::NcclError::Kind;
  try {
    work();
  } catch (const Halted&) {
    return;
  } catch (const StepAborted&) {
    return;  // From a side channel. The host engine has already tripped the latch.
  } catch (const Terminated&) {
    return;
  } catch (const MismatchError& error) {
    end(Reason::mismatch, error.what());
  } catch (const device::Error& error) {
    end_on_device_loss(error.finding());
  } catch (const device::NcclError& error) {
    if (phase_ != Phase::running) return;  // This member's own abort caused the error.
    if (const auto loss = device::runtime::probe()) return end_on_device_loss(*loss);
    // All ranks get the same refusal. After a recovery it may be one newcomer's doing, and ending
    // them all would lose every copy of their state.
    if (error.kind() == Failure::refusal && generation == 0) {
      return end(Reason::failed, error.what());
    }
    raise(error.kind() == Failure::device ? Cause::device : Cause::link, error.what(), generation);
  }
}

/// The fault names no member, because NCCL does not say which peer has failed.
void DeviceEngine::raise(Cause cause, std::string evidence, Generation generation) {
  const std::lock_guard lock(mutex_);
  if (!closed_) latch_.raise({cause, generation, MemberId::none, -1, std::move(evidence)});
}

void DeviceEngine::end(Reason reason, const std::string& message) {
  const std::lock_guard lock(mutex_);
  if (!closed_) latch_.end(Terminated(reason, message));
}

void DeviceEngine::end_on_device_loss(const device::Finding& finding) {
  end(Reason::failed, "the device has failed: " + finding.evidence);
}

void DeviceEngine::throw_failure(std::string_view group, std::string_view operation) {
  const auto lock = host_->lock();
  host_->check(group, operation);
  // The check has passed, so another thread has been through a whole recovery meanwhile.
  throw StepAborted({Cause::membership, generation_, MemberId::none, -1, "the group was rebuilt",
                     std::string(group), std::string(operation)});
}

void DeviceEngine::run_watcher() {
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, poll_interval, [&] { return closed_; })) {
    if (halting()) continue;
    const Communicators communicators = select(is_no_test);
    const Generation generation = generation_;
    watching_ = true;
    lock.unlock();
    try {
      latch_errors([&] { watch(communicators); }, generation);
    } catch (const std::exception& error) {
      end(Reason::failed, fmt::format("cannot watch the device: {}", error.what()));
    }
    lock.lock();
    watching_ = false;
    if (phase_ != Phase::running) changed_.notify_all();
  }
}

void DeviceEngine::watch(const Communicators& communicators) {
  if (const auto loss = device::runtime::loss()) throw device::Error(*loss);
  checker_.advance();
  for (const auto& communicator : communicators) communicator->ready();
  oldest_unfinished();
}

void DeviceEngine::run_guard() {
  std::unique_lock lock(mutex_);
  while (!closed_) {
    if (phase_ == Phase::running) check_deadline();
    if (phase_ == Phase::running && latch_.tripped() && !communicators_.empty() && !is_keeping()) {
      phase_ = Phase::stopping;
    }
    if (phase_ == Phase::stopping) stop(lock);
    changed_.wait_for(lock, poll_interval);
  }
}

void DeviceEngine::check_deadline() {
  const auto oldest = std::ranges::find(launches_, false, &Launch::is_finished);
  if (oldest == launches_.end()) return;
  const Launch& launch = **oldest;
  const auto deadline = std::max(launch.began + launch.timeout, extended_deadline_.load());
  if (Clock::now() < deadline) return;
  latch_.raise({Cause::timeout, generation_, MemberId::none, -1,
                fmt::format("{} on group {} was unfinished on the device after its timeout of {}",
                            launch.operation, launch.group, format_duration(launch.timeout))});
}

/// Aborts every communicator, or those of a discard(). Ends in `stopped` once nothing of this
/// generation is left in NCCL or on a CUDA stream, or in `hung` if that takes too long.
void DeviceEngine::stop(std::unique_lock<std::mutex>& lock) {
  const auto fault = std::make_shared<const Fault>(latch_.fault().value_or(
      Fault{Cause::membership, generation_, MemberId::none, -1, "the group is being rebuilt"}));
  std::erase_if(launches_, std::mem_fn(&Launch::is_finished));
  for (const auto& launch : launches_) launch->fault = fault;

  const Selection selects = discarding_ && !latch_.tripped() ? discarding_ : Selection(is_any);
  kept_.reset();
  aborting_ = true;
  start_thread("regroup-abort", [self = shared_from_this(), all = select(selects)] {
    self->abort_all(all);
  }).detach();
  std::erase_if(communicators_, [&](const auto& entry) { return selects(entry.first); });
  const Duration limit = settings_.abort_timeout;
  abort_deadline_ = Clock::now() + limit;
  const bool has_ended = changed_.wait_for(lock, limit, [&] { return !aborting_ && !watching_; });
  abort_deadline_ = Clock::time_point();
  if (has_ended) {
    phase_ = Phase::stopped;
  } else {
    log::error("NCCL's abort has not returned in {}", format_duration(limit));
    std::vector<CudaStream> stuck;
    for (const auto& launch : launches_) {
      stuck.push_back(launch->stream);
      stuck.insert(stuck.end(), launch->waiters.begin(), launch->waiters.end());
    }
    device::abandon(stuck);
    phase_ = Phase::hung;
  }
  launches_.clear();
  changed_.notify_all();
}

/// The body of the abort thread, which is detached because NCCL's abort may never return.
void DeviceEngine::abort_all(const Communicators& communicators) {
  device::Communicator::abort(communicators);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return enqueuing_ == 0; });
  const auto launches = launches_;
  std::vector<CudaStream> streams;
  for (const auto& [key, stream] : streams_) streams.push_back(stream.get());
  lock.unlock();
  // Regroup's own copies and kernels may be queued behind NCCL's, and still use callers' buffers.
  // So may what a caller has put on a Work::stream().
  const auto await_event = [&](const device::Event& event) {
    for (const device::Backoff backoff; !hung() && !event.has_happened();) backoff.pause();
  };
  latch_errors(
      [&] {
        for (const auto& launch : launches) {
          if (launch->event) await_event(*launch->event);
        }
        for (const CudaStream stream : streams) await_event(device::Event(stream));
      },
      generation_);
  lock.lock();
  aborting_ = false;
  changed_.notify_all();
}

}  // namespace regroup::collective
