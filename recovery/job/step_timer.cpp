#include "recovery/job/step_timer.hpp"

#include <algorithm>
#include <thread>

namespace regroup {
namespace {

using namespace std::chrono_literals;

static_assert(step_phases.size() == protocol::StepTiming::phases.size());

/// From the start of one timed step to the next. It also keeps a short disturbance from spanning
/// enough of them to name a rank.
constexpr Duration least_rest = 100ms;

/// Some five hundred times what one of the stopwatch's system calls takes.
constexpr Duration rest_per_call = 500us;

}  // namespace

StepTimer::Attempt::Attempt(StepTimer& timer, const protocol::StepTiming& lap)
    : step_timer_(timer),
      lap_(lap),
      agreed_(std::exchange(timer.agreed_, false)),
      timed_(agreed_ || timer.drag_) {
  if (agreed_) step_timer_.rests_until_ = std::chrono::steady_clock::now() + least_rest;
  if (timed_) step_timer_.stopwatch_->start();
}

StepTimer::Attempt::~Attempt() {
  if (timed_) step_timer_.stopwatch_->stop();
}

void StepTimer::Attempt::take_time() {
  Stopwatch& stopwatch = *step_timer_.stopwatch_;
  if (const int percent = step_timer_.drag_ ? step_timer_.drag_->at(phase_) : 0) {
    std::this_thread::sleep_for((stopwatch.read().own - phase_began_) * percent / 100);
  }
  const Stopwatch::Reading now = stopwatch.read();
  lap_.own.at(phase_) = std::max(now.own - std::exchange(phase_began_, now.own), Duration());
  if (++phase_ == 1 && agreed_) {
    // The compute phase has most of the operations, and ends before the vote.
    step_timer_.rests_until_ += now.system_calls * rest_per_call;
  }
  if (phase_ < lap_.own.size() || !agreed_) return;
  lap_.waited = std::max(now.waited, Duration());
  const std::lock_guard lock(step_timer_.mutex_);
  step_timer_.laps_.push_back(lap_);
}

void StepTimer::slow_down(const Injection& injection) {
  if (!drag_) drag_.emplace();
  for (std::size_t i = 0; i < step_phases.size(); ++i) {
    if (injection.only_in.value_or(step_phases[i]) == step_phases[i]) {
      (*drag_)[i] = injection.percent;
    }
  }
}

std::vector<protocol::StepTiming> StepTimer::take_timings() {
  const std::lock_guard lock(mutex_);
  return std::exchange(laps_, {});
}

}  // namespace regroup
