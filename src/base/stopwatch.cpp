#include "src/base/stopwatch.hpp"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>

namespace regroup {
namespace {

Duration read_clock(clockid_t clock) noexcept {
  timespec time{};
  ::clock_gettime(clock, &time);
  return std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec);
}

/// The total time that a thread has waited in the run queue, which is the second number in its
/// schedstat file. Zero on kernels that have no such file.
Duration time_in_queue(const Fd& statistics) noexcept {
  std::array<char, 96> text{};
  if (!statistics || ::pread(statistics.get(), text.data(), text.size() - 1, 0) <= 0) return {};
  const char* second = std::strchr(text.data(), ' ');
  return Duration(second != nullptr ? std::max(std::strtoll(second, nullptr, 10), 0LL) : 0);
}

}  // namespace

void Stopwatch::start() noexcept {
  const std::lock_guard lock(mutex_);
  thread_ = std::this_thread::get_id();
  statistics_ = Fd(::open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC));
  ::pthread_getcpuclockid(::pthread_self(), &processor_clock_);
  advance(other_waits_ > 0);
  reading_ = {};
  running_ = true;
}

void Stopwatch::stop() noexcept {
  const std::lock_guard lock(mutex_);
  running_ = false;
  statistics_ = Fd();
}

Stopwatch::Reading Stopwatch::read() noexcept {
  const std::lock_guard lock(mutex_);
  advance(other_waits_ > 0);
  return reading_;
}

int* Stopwatch::pause() noexcept {
  const std::lock_guard lock(mutex_);
  const bool is_own = std::this_thread::get_id() == thread_;
  advance(other_waits_ > 0 || !is_own);
  return &++(is_own ? own_waits_ : other_waits_);
}

void Stopwatch::resume(int& waits) noexcept {
  const std::lock_guard lock(mutex_);
  advance(other_waits_ > 0);
  --waits;
}

void Stopwatch::advance(bool needs_processor_time) noexcept {
  const Duration queued = time_in_queue(statistics_);
  const Duration unqueued = read_clock(CLOCK_MONOTONIC) - queued;
  const Duration processor = needs_processor_time ? read_clock(processor_clock_) : processor_;
  const Duration passed = unqueued - std::exchange(unqueued_, unqueued);
  const Duration computed = processor - std::exchange(processor_, processor);
  const Duration own = own_waits_ > 0 ? Duration() : other_waits_ > 0 ? computed : passed;
  reading_.own += own;
  reading_.waited += passed - own;
  reading_.system_calls += needs_processor_time ? 2 : 1;
}

}  // namespace regroup
